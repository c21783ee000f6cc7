VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= runs/quickstart
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install quickstart test lint

install: $(VENV)/.installed

quickstart: $(VENV)/.installed
	$(BIN)/tabjepa run jobs/quickstart.yaml --out "$(OUT)"

# Tests that start Ray run by themselves, since its start-up times out on a busy machine.
test: lint
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m compileall -q tabjepa benchmarks experiments  # or, where Python keeps no bytecode, each process compiles them
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m "not ray" --numprocesses 2 --dist worksteal
	$(BIN)/python -m pytest -m ray
endif

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt .python-version
	PYTHON="$(PYTHON)" scripts/create-venv.sh $(VENV)
	$(PIP_INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP_INSTALL) --editable '.[dev]'
	touch $@
