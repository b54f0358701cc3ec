PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test test-all snapshots lint format setup

run: setup
	$(BIN)/stitch build programs/llama_block.py -o build/llama_block

test: setup
	$(BIN)/pytest -n 2 -m "not slow"

test-all: setup
	$(BIN)/pytest -n 2

snapshots: setup
	STITCH_UPDATE_SNAPSHOTS=1 $(BIN)/pytest -q tests/snapshots/test_snapshots.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $$(find stitch/cuda examples -name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.cuh')

setup: $(READY)

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("stitch needs Python 3.11 or later: run make with PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -e ".[dev]"
	touch $@
