PYTHON ?= python3
PYTHON38 ?= python3.8
VENV := .venv
BIN := $(VENV)/bin
NATIVE_FILES = $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
PYTEST_OPTIONS := --numprocesses=auto --maxprocesses=4 --dist=loadgroup --timeout=600

.PHONY: demo test test-cpu test-gpu bench torchcsprng lint format gpu-check
.PRECIOUS: $(VENV)/extra-%

demo: $(VENV)/extra-demo
	$(BIN)/falkor demo

test: $(VENV)/extra-test
	@$(MAKE) --no-print-directory --keep-going --jobs=1 test-cpu test-gpu

test-cpu: $(VENV)/extra-test
	$(BIN)/python -m pytest $(PYTEST_OPTIONS) --ignore=tests/gpu

GPU_RUNNER = $(shell $(BIN)/python -c "import torch; print('pytest' if torch.cuda.is_available() else 'tests.emulator')")
test-gpu: $(VENV)/extra-test
	$(BIN)/python -m $(GPU_RUNNER) $(PYTEST_OPTIONS) tests/gpu

bench: $(VENV)/extra-bench
	$(BIN)/python -m benchmarks

# The real torchcsprng, for the benchmarks to time. It needs torch 1.8.1, and so an old Python.
torchcsprng:
	$(PYTHON38) -m venv $(VENV)/torchcsprng
	$(VENV)/torchcsprng/bin/pip install --quiet torchcsprng==0.2.1

lint: $(VENV)/extra-test $(VENV)/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_FILES)
	.ci/clang-tidy $(BIN)

format: $(VENV)/extra-lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE_FILES)

# Installs nothing: it needs torch, nvcc, ninja, numpy, pytest, click and rich.
GPU_PYTHON = $(if $(wildcard $(VENV)/extra-test),$(BIN)/python,$(PYTHON))
gpu-check:
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a GPU, and torch sees none.')"
	timeout 330 $(GPU_PYTHON) -m pytest tests/gpu
	timeout 130 $(GPU_PYTHON) -m benchmarks cuda --json

$(BIN)/pip:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('Python 3.11 or later is needed: make PYTHON=python3.12 ...')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/extra-%: pyproject.toml setup.py | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, torch takes a few minutes."
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
