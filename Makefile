PYTHON ?= python3
BIN := .venv/bin
# Drivers from 580 on run CUDA 13, and older ones CUDA 12. With no driver this is empty, and JAX runs on the CPU.
CUDA := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
	| awk -F. 'NR == 1 && $$1 + 0 > 0 { print ($$1 >= 580 ? "cuda13" : "cuda12") }')

EXTRAS := serve$(CUDA:%=,%)

# JAX=0.11.2 installs that version of jax. By default it is the newest that is allowed.
PINNED := $(if $(JAX),jax==$(JAX))

# With bytecode, or each of the tests' many processes compiles the project again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-slow test-cluster test-notebook soak lint gpu-check

install: .venv/installed

demo: install
	$(BIN)/python examples/ask_document.py

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

test-cluster: .venv/installed-dev
	$(BIN)/pip install --quiet --editable ".[ray]"
	$(BIN)/python -m pytest -q tests/specstream_jax/serving/cluster_check.py

test-notebook: .venv/installed-dev
	$(BIN)/python scripts/run_notebook.py examples/long_document.ipynb

soak: .venv/installed-dev
	PYTHONPATH=. $(BIN)/python scripts/soak.py --hybrid --disk --quantization=int4

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs nothing, for a machine with no network.
gpu-check:
	PYTHONPATH=. $(or $(wildcard $(BIN)/python),$(PYTHON)) scripts/gpu_check.py

.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]" $(PINNED)
	touch $@

# The tests compile for absent GPUs with the CUDA plugin, which must be of jaxlib's own version.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]" $(PINNED)
ifeq ($(CUDA)$(shell uname -s),Linux)
	$(BIN)/pip install --quiet nvidia-cuda-nvcc-cu12 \
		"jax-cuda12-plugin==$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')"
endif
	touch $@
