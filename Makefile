PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip
INSTALL := $(PIP) install --quiet --constraint constraints.txt --editable
ifndef OUT
OUT := runs/mario-$(shell date +%Y%m%d-%H%M%S)
endif

.PHONY: run test lint wheel

run: $(VENV)/.installed
	$(BIN)/popjax train mario --out "$(OUT)" $(FLAGS)
	$(BIN)/popjax replay "$(OUT)" --out "$(OUT)/replay.gif"
	$(BIN)/popjax plot "$(OUT)" --out "$(OUT)/curves.png"
	@echo "Watch $(OUT)/replay.gif, and see how it learned in $(OUT)/curves.png"

test: $(VENV)/.installed-dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(VENV)/.installed-dev
	$(BIN)/python -m build --wheel

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev]"
	@touch $@ $(VENV)/.installed
