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
# Under pip this is the jaxlib that pyproject.toml pins for the build.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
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
# Without contraction, each vector width gives the same bits. -O3 would only take longer to build.
set(options -Wall -Wextra -fno-math-errno -fno-trapping-math -ffp-contract=off
  -O2 -ftree-vectorize $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>)
if(CBOPT_SANITIZE)
  list(APPEND options -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(cbopt_kernels PRIVATE -fsanitize=address,undefined)
endif()
target_compile_options(cbopt_kernels PRIVATE ${options})

# The arithmetic, for one instruction set. Narrower ones must come first: of the standard library's
# inline functions, the linker keeps the first copy.
function(add_variant name)
  add_library(${name} OBJECT cbopt/kernels/arithmetic.cc cbopt/kernels/lifelong.cc)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_compile_definitions(${name} PRIVATE CBOPT_VARIANT=${name})
  target_compile_options(${name} PRIVATE ${options} ${ARGN})
  set_target_properties(${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(cbopt_kernels PRIVATE ${name})
  set(variants ${variants} ${name} PARENT_SCOPE)
endfunction()
# Most of this kernel is matrix products, which take twice as long without fused multiply-adds.
set_source_files_properties(cbopt/kernels/lifelong.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
add_variant(baseline)
# A sanitized build does not vectorise, so its variants would not differ.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT CBOPT_SANITIZE)
  add_variant(avx2 -mavx2 -mfma)
  add_variant(avx512 -mavx512f -mavx512bw -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(cbopt_kernels PRIVATE CBOPT_X86_VARIANTS)
endif()

if(CBOPT_IN_PLACE)
  set_target_properties(cbopt_kernels PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/cbopt/kernels")
  return()
endif()

# An error in the usual build would end the install, so they are built while they are installed.
set_target_properties(cbopt_kernels ${variants} PROPERTIES EXCLUDE_FROM_ALL ON)
install(CODE "
  execute_process(
    COMMAND [[${CMAKE_COMMAND}]] --build [[${PROJECT_BINARY_DIR}]] --target cbopt_kernels
    RESULT_VARIABLE failed)
  if(failed)
    message(WARNING [[Installing cbopt without its CPU kernels: they did not compile.]])
  endif()")
install(TARGETS cbopt_kernels LIBRARY DESTINATION cbopt/kernels OPTIONAL)
