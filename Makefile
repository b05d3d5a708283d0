PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test reproduce lint docs tutorials bench

demo: .venv/.core
	$(BIN)/interp demo

test: .venv/.dev
	$(PYTEST) -m '$(if $(CI),not reproduction,not slow)'

reproduce: .venv/.dev
	$(PYTEST) -m reproduction

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs site

tutorials: .venv/.dev
	$(BIN)/python docs/run_tutorials.py

bench: .venv/.bench
	$(BIN)/python -m benchmarks

# torch goes first, so that a build that suits the machine is in place before anything else asks for one.
.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "interp needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.core
	$(PIP) --editable '.[$*]'
	touch $@
