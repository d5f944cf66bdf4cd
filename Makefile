PYTHON ?= python3
TORCH_INDEX ?= $(if $(shell command -v nvidia-smi),,https://download.pytorch.org/whl/cpu)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := kernels/cpu/CMakeLists.txt $(shell find kernels/cpu/src -type f)
# The editable install lists the modules, so it is renewed when one is added or removed.
MODULES := $(shell find engine tuner kernels -name '*.py' | sort | cksum | cut -d' ' -f1)

.PHONY: install demo test test-slow test-all test-reach lint docs sanitize clean

install: .venv/.tune-$(MODULES)

# Where there is no NVIDIA driver, torch's CPU build saves several GB. If its index is out of reach, pip's own is used.
.venv/.dependencies: constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing torch"
	@$(if $(TORCH_INDEX),$(PIP) --retries 0 --timeout 10 --no-deps --index-url $(TORCH_INDEX) torch 2>/dev/null,true) || true
	$(PIP) torch scikit-build-core nanobind cmake ninja
	touch $@

# A failed build is cleared away, or CMake would keep to the compiler that failed.
.venv/.tune-$(MODULES): .venv/.dependencies pyproject.toml $(NATIVE)
	@echo "Building tune"
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable '.[dev]'
	@$(BIN)/python -c 'import tune.kernels.cpu._native' 2>/dev/null && rm -f .venv/.tune-* && touch $@ || \
	  { rm -rf build/native; echo "The C++ kernels did not build, so tune will be slow." \
	    "To see why: source $(BIN)/activate; pip install -v --no-build-isolation -e ."; }

demo: install
	PATH="$(CURDIR)/$(BIN):$$PATH" bash docs/demo.sh

# Runs the tests that the marks in $(1) select: on $(2) workers, and then those that need the machine to themselves.
# A worker takes a whole file, so that its tests can share servers.
define run_tests
	$(BIN)/python -c 'import tune.kernels.cpu._native'
	$(BIN)/pytest --numprocesses $(2) --dist loadfile --no-loadscope-reorder -m '$(1) and not alone'
	$(BIN)/pytest -m '$(1) and alone'
endef

test: install
	$(call run_tests,not slow,2)

# Many slow tests wait for timeouts, so a third worker keeps two cores busy.
test-slow: install
	$(call run_tests,slow,3)

test-all: install
	$(call run_tests,(slow or not slow),3)

# Runs `make test`, and fails if there is a source module in which it called no function.
test-reach: install
	$(BIN)/python tests/support/reach.py $(MAKE) test

# mypy and import-linter cannot follow the editable install, so the sources are linked into the package's shape.
# `python -S` leaves that install's import hook out.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types/tune
	ln -sf $(addprefix ../../../,cli.py tuner engine kernels) build/types/tune/
	cd build/types && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p tune
	cd build/types && PYTHONPATH=$$(echo ../../.venv/lib/python*/site-packages) \
	  ../../$(BIN)/python -S ../../$(BIN)/lint-imports --no-logo ../../pyproject.toml

docs: install
	$(BIN)/python docs/generate.py

sanitize: install
	PATH="$(CURDIR)/$(BIN):$$PATH" python tests/support/sanitize.py

clean:
	rm -rf .venv build
