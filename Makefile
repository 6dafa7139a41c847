PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/installed
	$(BIN)/memtune demo

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

benchmarks: .venv/installed
	$(BIN)/python benchmarks/small_trials.py
	$(BIN)/python benchmarks/caller_memory.py
	$(BIN)/python benchmarks/large_array.py
	$(BIN)/python benchmarks/bookkeeping.py
	$(BIN)/python benchmarks/pruned_search.py
	$(BIN)/python benchmarks/estimates.py
	$(BIN)/python benchmarks/edge.py

.venv/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("memtune needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
