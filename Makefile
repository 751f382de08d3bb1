PYTHON ?= python3
BIN := .venv/bin
SCENARIO ?= earth-mars

.PHONY: setup run test test-slow lint

setup: .venv/installed
	@$(BIN)/python -m compileall -q dtnd

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[study,dask,dev]'
	touch $@

run: setup
	$(BIN)/dtnd run $(SCENARIO) --out results/$(notdir $(basename $(SCENARIO)))

test: setup
	$(BIN)/pytest -q -n 3

test-slow: setup
	$(BIN)/pytest -q -n 3 -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
