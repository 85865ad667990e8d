#!/bin/sh
# Runs the kernel tests under AddressSanitizer and UBSan (Linux, GCC):
#   asan.sh [PYTHON [PYTEST_ARGUMENTS...]]
# It works on a copy, so that a sanitized library never stays behind in the checkout.
set -eu
python=$("${1:-python}" -c 'import sys; print(sys.executable)')
[ $# -eq 0 ] || shift
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/../.."
cp -r CMakeLists.txt conftest.py pyproject.toml cbopt tests "$copy"
cd "$copy"
rm -f cbopt/kernels/*.so
cmake -S . -B build -DCBOPT_IN_PLACE=ON -DCBOPT_SANITIZE=ON -DPython_EXECUTABLE="$python"
cmake --build build

# Python is not sanitized, so the runtime must be loaded first, and C++'s with it for exceptions.
runtime="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# -S skips the hook by which an editable install would put its own library in this one's place.
sanitized() {
  PYTHONPATH=$packages LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 "$python" -S "$@"
}
sanitized -c "import cbopt; cbopt.cpu_kernels(require=True)
assert '$(pwd -P)/cbopt/kernels/' in open('/proc/self/maps').read(), 'another cbopt was imported'"
sanitized -m pytest -q --capture=sys -m 'not peers' tests/kernels/test_kernels.py \
  tests/lifelong/test_rule.py "$@"
