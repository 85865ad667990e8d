# Builds the CPU kernels. `pip install .` and `pip install -e .` run this for you.
#
# To build them in place for a checkout that is not installed, with a Python that has jaxlib:
#
#   cmake -S . -B build -DCBOPT_IN_PLACE=ON -DPython_EXECUTABLE=$(which python) && cmake --build build
#
# Add -DCBOPT_SANITIZE=ON for AddressSanitizer; tests/kernels/asan.sh does so on a copy.
cmake_minimum_required(VERSION 3.18)
project(cbopt LANGUAGES NONE)

option(CBOPT_IN_PLACE "Write the library into cbopt/kernels/ of the source tree" OFF)
option(CBOPT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# The kernels only add speed, so an install goes ahead without them.
macro(skip_kernels reason)
  if(CBOPT_IN_PLACE)
    message(FATAL_ERROR "Cannot build cbopt's CPU kernels: ${reason}.")
  endif()
  message(WARNING "Installing cbopt without its CPU kernels: ${reason}.")
  return()
endmacro()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  skip_kernels("no working C++ compiler was found")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
enable_language(CXX)
if(MSVC OR NOT "cxx_std_17" IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  skip_kernels("they need GCC or Clang with C++17")
endif()

find_package(Python COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${jaxlib_folder}/include/xla/ffi/api/ffi.h")
  skip_kernels("${Python_EXECUTABLE} has no jaxlib, whose headers they need")
endif()

find_package(Threads REQUIRED)
add_library(cbopt_kernels MODULE cbopt/kernels/kernels.cc)
target_include_directories(cbopt_kernels SYSTEM PRIVATE "${jaxlib_folder}/include")
target_link_libraries(cbopt_kernels PRIVATE Threads::Threads)
target_compile_features(cbopt_kernels PRIVATE cxx_std_17)
set_target_properties(cbopt_kernels PROPERTIES PREFIX lib SUFFIX .so CXX_VISIBILITY_PRESET hidden)
# Without errno and traps, square roots and selects vectorise, and every value is still IEEE's.
# Without contraction, each vector width gives the same bits.
target_compile_options(cbopt_kernels PRIVATE
  -Wall -Wextra -fno-math-errno -fno-trapping-math -ffp-contract=off)

if(CBOPT_SANITIZE)
  target_compile_options(cbopt_kernels PRIVATE
    -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(cbopt_kernels PRIVATE -fsanitize=address,undefined)
endif()
if(CBOPT_IN_PLACE)
  set_target_properties(cbopt_kernels PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/cbopt/kernels")
endif()
install(TARGETS cbopt_kernels LIBRARY DESTINATION cbopt/kernels)
