PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: setup setup-full demo lint test test-full test-gpu bench

setup: .venv/.installed
setup-full: .venv/.installed-full

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv/.installed-full: .venv/.installed tests/ui/widgets7.txt
	$(INSTALL) --constraint constraints.txt --editable ".[dev,browser,platforms]"
	$(INSTALL) --no-deps --upgrade --target .venv-widgets7 --requirement tests/ui/widgets7.txt
	scripts/install_chromium.sh
	scripts/install_llama_cpp.sh
	touch $@

demo: setup
	$(BIN)/nbkit demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST)

test-full: setup-full lint
	$(PYTEST) -m "not gpu"

test-gpu: setup
	$(BIN)/pytest -m gpu -rs

bench: setup
	$(if $(DATA),,$(error Name the pairs to measure on: make bench DATA=pairs.json))
	$(BIN)/python -m benchmarks.speed "$(DATA)" $(BENCH)
	$(BIN)/python -m benchmarks.scaling "$(DATA)"
	$(BIN)/python -m benchmarks.startup
