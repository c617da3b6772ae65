PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: quickstart test lint gpu-check

quickstart: .venv/installed
	$(BIN)/llm-unlearn run quickstart --out runs/quickstart

test: .venv/dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# In your own environment, which has a PyTorch for your GPU, and pytest and hypothesis.
gpu-check:
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/gpu_check.py

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# kronfluence, the peer in one test, asks for torchvision and does not use it.
.venv/dev-installed: .venv/installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps kronfluence einconv einops opt_einsum
	touch $@
