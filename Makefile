# `make demo` and `make test` each install what they need into .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

PYTEST = $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test lint check durations

demo: $(VENV)/.core
	$(BIN)/python examples/digits/write_images.py out/demo
	$(BIN)/optimize run examples/digits/recipe.yaml
	$(BIN)/optimize predict out/digits --named --top-k 1 out/demo/images/val/*/00[0-4].png

test: $(VENV)/.test
	$(PYTEST)

check: lint
	$(PYTEST) -m 'not slow'

durations: $(VENV)/.test
	$(PYTEST) --record-durations

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

# Ultralytics' and RapidOCR's own requirements would add a second OpenCV, and clients of Ultralytics' services.
# RapidOCR is pure Python, and runs on later Pythons than it declares.
$(VENV)/.test: $(VENV)/.core
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps --ignore-requires-python ultralytics rapidocr-onnxruntime
	touch $@
