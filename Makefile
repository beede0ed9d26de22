# Each target makes its own virtual environment first, if that is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
# Installed in one go, so that pip picks a pair that match. It may hold any of pip's
# arguments, such as the --index-url of PyTorch's CPU builds.
TORCH ?= "torch>=2.9" torchvision

BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-slow test-all lint reference install install-dev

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

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.has-torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pdiff needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(TORCH)
	$(BIN)/python -c "import torchvision"
	@touch $@

$(VENV)/.installed: pyproject.toml | $(VENV)/.has-torch
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/.has-torch
	$(BIN)/pip install --editable ".[dev]"
	@touch $@ $(VENV)/.installed
