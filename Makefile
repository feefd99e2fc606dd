PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo serve test lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/secateur demo

serve: install
	$(BIN)/secateur serve

# One thread for each test process: two that each want every core slow each other tenfold.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.bench $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
