PYTHON ?= python3
PYTHON_T ?= python3.14t
VENV ?= .venv
WHEELS ?= $(shell $(PYTHON) -c 'import sys; print(f"3.{sys.version_info[1]}{sys.abiflags}")')
PROVIDERS ?= rxe siw
BIN := $(VENV)/bin
COMPILED := $(shell find src -name '*.pyx' -o -name '*.pxd' -o -name '*.h')
# The name changes when rdma-core's headers are installed, so that the next build takes them in.
BUILT := $(VENV)/built$(if $(wildcard /usr/include/rdma/rdma_cma.h),,-without-rdma)
QUICK := tests/contract tests/docs/test_docs_links.py tests/opening/test_addresses.py \
	tests/package/test_package_imports.py tests/package/test_package_surface.py \
	-k 'not contract or (shm-blocking or tcp-asyncio and not tls) and not million'

.PHONY: build demo test test-gpu lint clean bench bench-blocks bench-groups
.PHONY: check wheel test-wheel
.PHONY: fuzz sanitize sanitize-threads sanitize-rdma test-free-threaded soak soak-rdma
.SILENT: $(BIN)/python $(VENV)/installed $(BUILT)

build: $(BUILT)

demo: build $(VENV)/extra-arrays
	$(BIN)/python -m ferrule bench --sizes 8,1M --duration 0.3
	$(BIN)/python examples/demo.py

check: lint
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile $(QUICK) $(ARGS)

wheel:
	tools/make-wheels $(WHEELS)

test-wheel: wheel
	tools/test-wheels $(WHEELS) -- $(ARGS)

test: build $(VENV)/extra-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# For a machine that reaches no package registry: it uses only what $(PYTHON) has.
test-gpu:
	$(PYTHON) -c 'import cupy, torch; torch.zeros(1, device="cuda"); cupy.zeros(1)'
	$(PYTHON) setup.py -q build_ext --inplace
	FERRULE_TEST_GPU=1 PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest tests/gpu $(ARGS)
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu

lint: build $(VENV)/extra-test $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@echo cython-lint
	@PATH=$(abspath $(BIN)):$$PATH cython-lint $(shell find src tests -name '*.pyx' -o -name '*.pxd')

fuzz: build $(VENV)/extra-fuzz
	tools/sanitized $(BIN)/python -m tools.fuzz $(ARGS)

# The package's own builds would not use the sanitized code, and the guest has a target of its own.
sanitize: build $(VENV)/extra-test
	tools/sanitized $(BIN)/python -m pytest --ignore tests/rdma --ignore tests/package \
		--timeout 600 -m 'not unsanitized' $(ARGS)

sanitize-rdma: build $(VENV)/extra-test
	for provider in $(PROVIDERS); do RDMA_VM_TIMEOUT=7200 RDMA_VM_MEMORY=4G \
		tools/sanitized $(BIN)/python -m tests.rdma.harness $$provider --timeout 1200 \
		-m 'not unsanitized' $(or $(ARGS),tests/rdma/guest tests/contract) || exit; done

# Only what runs in one process: ThreadSanitizer cannot see an order that passes through a peer.
sanitize-threads: build $(VENV)/extra-test
	tools/sanitized --threads $(BIN)/python tools/thread_soak.py --seconds 30
	tools/sanitized --threads $(BIN)/python -m pytest tests/faults/test_tasks_waking_together.py

# Its extensions have their own names, so they lie beside the others.
test-free-threaded:
	$(MAKE) build PYTHON=$(PYTHON_T) VENV=.venv-free-threaded
	.venv-free-threaded/bin/pip install -q cloudpickle ml_dtypes numpy pytest pytest-timeout uvloop
	.venv-free-threaded/bin/python -c 'import sys, ferrule.aio; sys.exit(sys._is_gil_enabled())'
	.venv-free-threaded/bin/python -m pytest tests/contract $(ARGS)
	.venv-free-threaded/bin/python tools/thread_soak.py

soak: build
	$(BIN)/python tools/soak.py $(ARGS)

soak-rdma: build
	for provider in $(PROVIDERS); do tools/rdma-vm --provider $$provider \
		--timeout 86400 -- $(BIN)/python tools/soak.py $(ARGS) || exit; done

bench: build $(VENV)/extra-bench
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-blocks: build $(VENV)/extra-bench $(VENV)/block-peers
	$(BIN)/python -m benchmarks.blocks $(ARGS)

bench-groups: build $(VENV)/extra-bench $(VENV)/extra-test
	$(BIN)/python -m benchmarks.groups $(ARGS)

clean:
	rm -rf $(VENV) .venv-free-threaded build dist src/*.egg-info
	find src tests -name '*.so' -delete

$(BIN)/python:
	tools/make-venv $(PYTHON) $(VENV) || { rm -rf $(VENV); exit 1; }

# The extensions are compiled in place first, so that a change rebuilds only what it touches.
$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q 'setuptools>=77' 'Cython>=3.1'
	@echo "Compiling ferrule. The first time, this takes a few minutes."
	$(BIN)/python setup.py -q build_ext --inplace
	FERRULE_PREBUILT=1 $(BIN)/pip install -q --no-build-isolation -e .
	touch $@

$(BUILT): $(VENV)/installed setup.py $(COMPILED)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

# Their dependencies are for GPUs, and take gigabytes.
$(VENV)/block-peers: | $(VENV)/installed
	$(BIN)/pip install -q --no-deps nixl-cu12 mooncake-transfer-engine-non-cuda
	touch $@

$(VENV)/extra-%: pyproject.toml | $(VENV)/installed
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
		print(*project["optional-dependencies"]["$*"], sep="\n")' >$@.txt
	$(BIN)/pip install -q -r $@.txt
	touch $@
