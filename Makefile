PYTHON ?= python3
BIN := .venv/bin
# Pinned for this environment only; the package itself takes any recent PyTorch.
INSTALL := $(BIN)/python -m pip install --quiet torch==2.13.0

.PHONY: demo install test lint format bench-tools

demo: install
	$(BIN)/python scripts/demo.py

install: .venv/installed

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench-tools: install
	$(INSTALL) --editable ".[bench]"

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[plot]"
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev]"
	touch $@
