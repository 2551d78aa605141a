PYTHON ?= python3
BIN := .venv/bin
# Pinned for this environment only; the package itself takes any recent PyTorch.
INSTALL := $(BIN)/python -m pip install --quiet torch==2.13.0
# Every requirement on Gymnasium or the SB3 family, with its ">=" made "==".
OLDEST := $(subst >=,==,$(shell grep -oE '(gymnasium|stable-baselines3|sb3-contrib|rl_zoo3)>=[0-9.]+' pyproject.toml | sort -u))

.PHONY: demo install test test-oldest lint format bench-tools

demo: install
	$(BIN)/python scripts/demo.py

install: .venv/installed

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n 2

# The declared minimums go in a folder of their own, ahead of the usual versions.
test-oldest: .venv/installed-oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -m pytest -q -n 2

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

.venv/installed-oldest: .venv/installed-dev
	rm -rf .venv/oldest
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/oldest $(OLDEST)
	touch $@
