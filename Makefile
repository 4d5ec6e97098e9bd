PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# Bytecode is cached on first import, not at install. Without that cache, every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install study test test-all test-install docs serve-docs bench

install: .venv/.installed

study: .venv/.installed
	$(BIN)/interp study --out runs/default --overwrite --open

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(PYTEST) -m 'not slow'

test-all: test test-install docs
	$(PYTEST) -m slow

test-install:
	PYTHON=$(PYTHON) tests/install.sh

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

serve-docs: .venv/.installed-dev
	$(BIN)/mkdocs serve

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "interp needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv, which takes a minute or two the first time."
	$(INSTALL) .
	@touch $@

.venv/.installed-%: .venv/.installed
	$(INSTALL) '.[$*]'
	@touch $@
