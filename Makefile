PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -W ignore::UserWarning -m pip install --quiet
# It reads the index in a third of the time of the one that comes with Python 3.11.
QUICK_PIP := pip>=26
# Compiling every module takes longer than installing it, so each is compiled when first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint kernels packages

run: .venv/installed
	$(BIN)/python run_harness.py --scenario Offline --mode both $(ARGS)

# Three workers keep two cores busy, since many tests wait.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Numba comes first, so that the kernels compile while the rest is installed.
.venv/installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("This needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv --without-pip .venv
	$(PYTHON) -m pip --python $(BIN)/python install --quiet '$(QUICK_PIP)' || $(PYTHON) -m venv .venv
	$(PIP) --no-compile --constraint requirements.txt numba ml-dtypes msgspec
	@$(MAKE) --no-print-directory --jobs 2 kernels packages
	@touch $@

kernels:
	-$(BIN)/python -c 'from mtp_engine.cpu.program import Team; Team(1, 0)'

# The imports compile what `run` does not, but the other commands need.
packages:
	$(PIP) --no-compile --requirement requirements.txt --editable .
	$(BIN)/python -c 'import aiohttp.web, pyarrow.parquet, sympy'

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	@touch $@
