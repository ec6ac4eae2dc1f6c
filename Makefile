PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/installed
	$(BIN)/mmseg-volo train demo --resume

# Two test processes with one thread each: most tests are too small to keep two threads busy.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=lite $(BIN)/lint-imports

gpu-check: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU found.')"
	$(BIN)/pytest -q -n 4 tests/ops/test_forms.py tests/test_gpu.py
	$(BIN)/python -m benchmarks gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.py lite/pyproject.toml _mmseg_volo_startup.py | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: setup.py lite/pyproject.toml _mmseg_volo_startup.py | $(BIN)/python
	$(BIN)/pip install -e '.[dev,onnx]'
	touch $@ .venv/installed
