# `make` sets up, generates and shows a demo. `make test` runs the checks of CI.
# `make test TORCH=2.14.1` runs them on another release, in an environment of its own.

PINNED_TORCH := 2.13.0
TORCH ?= $(PINNED_TORCH)
PYTHON ?= python3
JOBS ?= 2
# The tests start hundreds of processes, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE
# With this set, PyTorch raises where it otherwise warns, so every machine sets it.
export CI := true

ifeq ($(TORCH),$(PINNED_TORCH))
VENV := .venv
else
VENV := .venv-$(TORCH)
endif
BIN := $(VENV)/bin
READY := $(VENV)/.ready
GENERATE := $(BIN)/gen-functionalization
ATEN := --aten -o generated/aten
EXAMPLE := --yaml yaml/native_functions.yaml -o generated/example
LIBRARY := build/aten-$(TORCH)/libRegisterFunctionalizationEverything.so
HARNESS := OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m

.PHONY: demo setup generate test long quick lint types drift format library libraries sweep fuzz graphs graph-kernels wheel-cases cuda clang models consumers matrix xla rules bench figures clean

demo: generate
	@$(BIN)/python examples/demo.py

setup: $(READY)

$(READY): pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "torch==$(TORCH)" --editable ".[dev]"
	touch $@

generate: $(READY)
	$(GENERATE) $(ATEN)
	$(GENERATE) $(EXAMPLE)

# The static checks run beside the tests, which at first wait for one C++ build.
test: $(READY)
	$(MAKE) --no-print-directory lint types drift & checks=$$!; \
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile -m "not long"; tests=$$?; \
	wait $$checks && exit $$tests

long: $(READY)
	$(BIN)/pytest --numprocesses $(JOBS) -m long

quick: $(READY)
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile -m "not slow and not long" --exitfirst --quiet

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/black --check --quiet .
	$(BIN)/lint-imports --no-cache

types: $(READY)
	$(BIN)/mypy

drift: $(READY)
ifeq ($(TORCH),$(PINNED_TORCH))
	$(GENERATE) $(ATEN) --check
	$(GENERATE) $(EXAMPLE) --check
else
	@echo "generated/ belongs to torch $(PINNED_TORCH), so it is not checked."
endif

format: $(READY)
	$(BIN)/ruff check --fix --exclude generated .
	$(BIN)/black --quiet --extend-exclude generated .

library: $(READY)
	$(GENERATE) build --aten -o $(dir $(LIBRARY))

# Every OpInfo operator and the known faults, under each pass. Disagreement is the output.
sweep: library
	@for pass in stock python:$(dir $(LIBRARY)) register:$(dir $(LIBRARY)) cpp:$(LIBRARY); do \
		echo "== $$pass"; \
		$(HARNESS) harness.opinfo_sweep $$pass --samples 3; \
		$(HARNESS) harness.random_programs $$pass --show 0 | tail -n 1; \
		$(HARNESS) harness.fuzz $$pass --count 2000 --show 0 | tail -n 1; \
		$(HARNESS) harness.faults $$pass | tail -n 1; \
	done

# For the other kernels: `make fuzz WAY_IN=register:build/fuzz`, or `cpp:LIBRARY` after `make library`.
WAY_IN ?= python:build/fuzz
fuzz: $(READY)
	$(GENERATE) --aten --lang python -o build/fuzz
	$(HARNESS) harness.fuzz $(WAY_IN) --count 20000

# Other people's libraries, which are too large for CI. They would bring their own torch.
libraries: $(READY) build/consumers/.ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/libraries fbgemm-gpu-cpu==1.8.0
	PYTHONPATH=$(CURDIR)/build/libraries:$(CURDIR)/build/consumers $(BIN)/pytest tests/libraries

# Random programs through torch.compile and export, with our entries and without; then reinplace.
# `make graphs SEEDS=0:21500` is the long run.
SEEDS ?= 0:300
INDUCTOR_SEEDS ?= 0:60
GRAPH_PROGRAMS := $(HARNESS) harness.graph_programs python:build/graphs
graphs: graph-kernels
	$(GRAPH_PROGRAMS) stock --mixed --entries aot_eager strict export --seeds $(SEEDS)
	$(GRAPH_PROGRAMS) stock --mixed --entries inductor --seeds $(INDUCTOR_SEEDS)
	$(GRAPH_PROGRAMS) --mixed --entries inductor --seeds $(INDUCTOR_SEEDS) --no-thresholds
	$(GRAPH_PROGRAMS) --mixed --hazards --seeds $(SEEDS)
	$(HARNESS) harness.ordinary_writes python:build/graphs stock --seeds $(INDUCTOR_SEEDS)
	$(HARNESS) harness.reinplaced_programs python:build/graphs --count 1000

graph-kernels: $(READY)
	$(GENERATE) --aten --lang python -o build/graphs

# The cases that ship in the torch wheel. It fails where PyTorch alone is right and we are not.
wheel-cases: graph-kernels
	$(HARNESS) harness.wheel_cases python:build/graphs

# These are skipped without a GPU.
cuda: $(READY)
	$(BIN)/pytest tests/cuda

# PyTorch for Linux needs libstdc++, so the libraries get that, and libc++ a test of its own.
CLANG := $(CURDIR)/build/clang/bin/clang++ -Wno-unused-command-line-argument
clang: $(READY) build/clang/.ready
	CXX="$(CLANG) --gcc-toolchain=/usr --sysroot=/" CXXFLAGS=-O0 \
	LIBCXX_COMPILER="$(CLANG) -stdlib=libc++ -Wl,-rpath,$(CURDIR)/build/clang/lib" \
		$(BIN)/pytest tests/runtime/cpp -m "not long"

build/clang/.ready:
	micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge clangxx libcxx libcxx-devel
	touch $@

# Architectures of transformers through both entries: forward, training and decoding.
models: graph-kernels build/transformers/.ready
	OMP_NUM_THREADS=1 PYTHONPATH=tests:build/transformers \
		$(BIN)/python -m harness.transformers_runs python:build/graphs

build/transformers/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --target $(@D) transformers==5.27.1
	touch $@

# An exported decoder in ONNX Runtime and in ExecuTorch.
consumers: build/consumers/.ready build/transformers/.ready
	PYTHONPATH=build/consumers $(BIN)/python examples/consumers/demo.py
	PYTHONPATH=build/transformers:build/consumers $(BIN)/python examples/consumers/generate.py

# With their dependencies, the first three would bring their own torch.
build/consumers/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps \
		executorch==1.4.1 torchao==0.18.0 pytorch-tokenizers==1.5.0
	$(BIN)/pip install --quiet --upgrade --target $(@D) onnx==1.24.0 onnxscript==0.7.2 \
		onnxruntime==1.32.0 flatbuffers pandas ruamel.yaml tabulate
	touch $@

# The tests that depend on PyTorch, on one release after another: `make matrix RELEASES=2.9`.
# conda-forge has small CPU builds of some. The others take 6 GB, and are removed afterwards.
RELEASES ?= 2.9 2.10 2.12 2.13 2.14 2.15 2.16
ON_CONDA_FORGE := 2.9 2.10 2.12 2.13 2.14
ENVS ?= build/torch
MATRIX_OPTIONS := -q -rfEs --numprocesses $(JOBS) --dist loadfile
MATRIX_TESTS ?= tests/conformance tests/runtime tests/integration/verify tests/integration/promises \
	tests/integration/adopting/test_aten_cache.py tests/integration/adopting/test_entry_point.py \
	tests/generator/reader/test_scan.py tests/generator/analysis/test_against_torchgen.py tests/generator/schema/test_against_dispatcher.py

matrix:
	@mkdir -p build/matrix; status=0; \
	for release in $(RELEASES); do \
		$(MAKE) --no-print-directory matrix-$$release || status=1; \
		$(if $(KEEP),,echo " $(ON_CONDA_FORGE) " | grep -qF " $$release " || rm -rf $(ENVS)/$$release;) \
	done; \
	for release in $(RELEASES); do echo "$$release: $$(tail -n 1 build/matrix/$$release.txt)"; done; \
	exit $$status

matrix-%: $(ENVS)/%/.ready
	CXXFLAGS=-O0 bash -o pipefail -c \
		'$(ENVS)/$*/bin/python -m pytest $(MATRIX_OPTIONS) $(MATRIX_TESTS) | tee build/matrix/$*.txt'

.PRECIOUS: $(ENVS)/%/.ready
$(ENVS)/%/.ready:
	rm -f build/matrix/$*.txt
	$(if $(filter $*,$(ON_CONDA_FORGE)),$(FROM_CONDA_FORGE),$(FROM_PYPI))
	$(@D)/bin/python -m pip install --quiet --editable . expecttest hypothesis numpy pytest pytest-xdist
	touch $@

FROM_CONDA_FORGE = micromamba create -qy -p $(abspath $(@D)) -c conda-forge pip \
	$(if $(filter 2.9,$*),python=3.11 'pytorch=2.9.1=cpu_generic*','pytorch=$*=cpu*')
FROM_PYPI = uv venv -q --seed --python $(PYTHON) $(@D) && \
	uv pip install -q --no-cache --python $(@D) 'torch==$*.*'

# The real torch_xla on a CPU: training, then random programs with stock, the C++ and the pass.
ON_XLA := PJRT_DEVICE=CPU PYTHONPATH=$(CURDIR)/tests:$(CURDIR)/build/xla $(ENVS)/2.9/bin/python -m
xla: build/xla/.ready
	$(ON_XLA) gen_functionalization build --aten -o build/test-aten-2.9.1
	$(ON_XLA) pytest -q -s tests/xla
	$(ON_XLA) harness.xla_programs stock | tail -n 1
	$(ON_XLA) harness.xla_programs cpp:build/test-aten-2.9.1/$(notdir $(LIBRARY)) --at-least 113
	$(ON_XLA) harness.xla_programs python:build/test-aten-2.9.1 --at-least 118

# With its dependencies, torch_xla would bring its own torch.
build/xla/.ready: $(ENVS)/2.9/.ready
	$(ENVS)/2.9/bin/pip install --quiet absl-py requests
	$(ENVS)/2.9/bin/pip install --quiet --upgrade --target $(@D) --no-deps torch_xla==2.9.0
	touch $@

# Rewrites the rules that are derived by running eager.
rules: $(READY)
	$(HARNESS) tools.derive_rules

bench: $(READY) build/transformers/.ready
	$(BIN)/python -m compileall -q codegen
	OMP_NUM_THREADS=1 PYTHONPATH=tests:build/transformers $(BIN)/python -m benchmarks

# Writes the last run of `make bench` into docs/figures.md, and draws its chart.
figures: build/matplotlib/.ready
	PYTHONPATH=tests:build/matplotlib $(BIN)/python -m benchmarks --publish

build/matplotlib/.ready: $(READY)
	$(BIN)/pip install --quiet --upgrade --target $(@D) matplotlib==3.11.2
	touch $@

clean:
	rm -rf build .hypothesis .mypy_cache .pytest_cache .ruff_cache
