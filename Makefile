PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILED := $(shell find src -name '*.pyx' -o -name '*.pxd' -o -name '*.h')

.PHONY: build demo test lint bench clean

build: $(VENV)/built

demo: build
	$(BIN)/python -m ferrule bench

test: build $(VENV)/extra-test
	$(BIN)/python -m pytest $(ARGS)

lint: build $(VENV)/extra-test $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo cython-lint
	@PATH=$(abspath $(BIN)):$$PATH cython-lint $(shell find src tests -name '*.pyx' -o -name '*.pxd')

bench: build $(VENV)/extra-bench
	$(BIN)/python -m benchmarks.peers $(ARGS)

clean:
	rm -rf $(VENV) build dist src/*.egg-info
	find src tests -name '*.so' -delete

# Debian's Python lacks ensurepip until python3-venv is installed.
$(BIN)/python:
	$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }

# The extensions are compiled in place first, so that a change rebuilds only what it touches.
$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q 'setuptools>=77' 'Cython>=3.1'
	$(BIN)/python setup.py -q build_ext --inplace
	FERRULE_PREBUILT=1 $(BIN)/pip install -q --no-build-isolation -e .
	touch $@

$(VENV)/built: $(VENV)/installed setup.py $(COMPILED)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

$(VENV)/extra-%: pyproject.toml | $(VENV)/installed
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*project["optional-dependencies"]["$*"], sep="\n")' >$@.txt
	$(BIN)/pip install -q -r $@.txt
	touch $@
