PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start hundreds of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-long test-cluster lint bench gpu

# On the CPU, since two workers would need two GPUs.
demo: $(VENV)/.demo
	CUDA_VISIBLE_DEVICES= $(BIN)/instep run -w 2 examples/digits.py

# What to run before each commit.
test: $(VENV)/.dev
	$(BIN)/pytest

# The other tests of CI. Without root, those of test-cluster skip.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -m '(slow or cluster) and not long'

# What to run before a release.
test-long: $(VENV)/.dev
	$(BIN)/pytest -m long

# Needs root: it makes two network namespaces, runs a Slurm in them, and removes them again.
test-cluster: $(VENV)/.dev
	$(BIN)/pytest -m cluster

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.large step
	$(BIN)/python -m benchmarks.prepared speed
	$(BIN)/python -m benchmarks.balance

# With the Python that has torch: a rented machine has its own, and perhaps no network.
gpu:
	PYTHONPATH=$(CURDIR)/src $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra, so that pip runs again only when the dependencies change.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
