PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# On every core, where pip would use one. Like pip, it passes over files that are not valid Python.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib llm_unlearn || true

.PHONY: quickstart test lint gpu-check

quickstart: .venv/installed
	$(BIN)/llm-unlearn run quickstart --out runs/quickstart

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# In your own environment, which has a PyTorch for your GPU, and pytest, hypothesis and tabulate.
gpu-check:
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/gpu_check.py

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	$(COMPILE)
	touch $@

# kronfluence, the peer in one test, asks for torchvision and does not use it.
.venv/dev-installed: .venv/installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps kronfluence einconv einops opt_einsum
	$(COMPILE)
	touch $@
