PYTHON ?= python3
BIN := .venv/bin
# The GPU targets install nothing, so they also run where a machine has a torch of its own.
ENGINE := PYTHONPATH=src $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: install demo serve test test-quick test-slow test-gpu test-oldest lint bench bench-gpu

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
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: install
	$(PYTEST) -m 'not slow' $(ARGS)

# Sweeps, faults, browsers and the distributed set-up. Then, alone and with every core, the
# README's commands as a new user runs them.
AS_SHIPPED := tests/product/test_as_shipped.py
test-slow: install
	$(PYTEST) -m slow --ignore $(AS_SHIPPED) $(ARGS)
	$(BIN)/pytest $(AS_SHIPPED)

# The engine on small nets, with no server and no browser.
test-quick: ARGS += $(addprefix tests/,data seams test_pipeline.py cuts/test_blocks.py \
	cuts/test_strategies.py model/test_capture.py prune/test_columns.py quantize/test_rounding.py \
	train/test_losses.py train/test_options.py)
test-quick: test

test-gpu:
	$(ENGINE) -m pytest --confcutdir tests/gpu tests/gpu $(ARGS)

# A second torch is too large for CI to install.
test-oldest: .venv/oldest/installed
	OMP_NUM_THREADS=1 .venv/oldest/bin/pytest tests/gpu tests/model/test_unusual.py \
		tests/model/test_free_size.py tests/model/test_programs.py $(ARGS)

.venv/oldest/installed: pyproject.toml
	$(PYTHON) -m venv .venv/oldest
	.venv/oldest/bin/pip install --editable . 'torch==2.11.*' 'torchvision==0.26.*' pytest hypothesis
	touch $@

bench-gpu:
	$(ENGINE) -m benchmarks.gpu $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.bench $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
