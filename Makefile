# Each target makes the virtual environment that it needs. Choose another Python with PYTHON=,
# and give it an environment of its own with VENV=.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test,rl,notebooks,lint
PINS ?=
PYTEST = $(VENV)/bin/python -m pytest -n auto --maxprocesses 8
BUILD_INPUTS = pyproject.toml CMakeLists.txt $(wildcard cbopt/kernels/*.cc cbopt/kernels/*.h)

.PHONY: demo test slow lint peers asan bench clean

demo: .venv-demo/installed  ## The demo. Options go in ARGS.
	.venv-demo/bin/cbopt demo $(ARGS)

test: $(VENV)/installed  ## The tests, the docstring examples and the manual's code.
	$(PYTEST) --doctest-modules cbopt tests

slow: $(VENV)/installed  ## Long checks, installs and notebooks. TESTS picks some files.
	$(PYTEST) -m slow $(TESTS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy cbopt

peers: .venv-peers/installed  ## Comparisons with torch.
	.venv-peers/bin/python -m pytest -n auto --maxprocesses 8 -m peers

asan: $(VENV)/installed  ## The kernel tests under AddressSanitizer.
	sh tests/kernels/asan.sh $(VENV)/bin/python

bench: .venv-peers/installed  ## All timings. Run it on an idle machine.
	.venv-peers/bin/python -m benchmarks.optimizers
	.venv-peers/bin/python -m benchmarks.continual_backprop
	.venv-peers/bin/python -m benchmarks.find_units

clean:
	rm -rf .venv .venv-* build dist cbopt-results

$(VENV)/installed: REQUIREMENTS = -e ".[$(EXTRAS)]" $(PINS)
.venv-demo/installed: REQUIREMENTS = -e .
.venv-peers/installed: REQUIREMENTS = -e ".[test]" torch==2.13.0
%/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet $(REQUIREMENTS)
	touch $@
