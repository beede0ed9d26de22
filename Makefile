# Each target makes its own virtual environment first, if that is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
# Installed in one go, so that pip picks a pair that match. It may hold any of pip's arguments.
TORCH ?= "torch>=2.9" torchvision
# Where to look for those first. On Linux, pip's default build brings several GB of CUDA, which is of
# no use without an NVIDIA driver. Set it to nothing for the default build.
ifeq ($(shell uname -s)$(shell command -v nvidia-smi),Linux)
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
endif

BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-all lint reference pictures install install-dev

demo: install
	$(BIN)/pdiff demo --out demo

test: install-dev
	$(PYTEST) -m "not slow"

test-slow: install-dev
	$(PYTEST) -m slow -rs

test-all: test test-slow

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

reference: $(if $(wildcard $(BIN)/pdiff),,install)
	$(BIN)/python -m pdiff.cli.reference docs/reference.md

pictures: demo
	$(BIN)/python docs/pictures/draw.py demo

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.has-torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pdiff needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
ifneq ($(TORCH_INDEX),)
	$(BIN)/pip install --retries 1 --index-url $(TORCH_INDEX) $(TORCH) \
		|| echo "PyTorch could not be installed from $(TORCH_INDEX). Trying the default build."
endif
	$(BIN)/pip install $(TORCH)
	$(BIN)/python -c "import torchvision"
	@touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.has-torch
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.has-torch
	$(BIN)/pip install --editable ".[dev]"
	@touch $@ $(VENV)/.installed
