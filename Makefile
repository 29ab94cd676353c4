PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint spec

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Regenerates the JSON Schema and the conformance files.
spec: $(INSTALLED)
	$(BIN)/python -m spec.generate

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	touch $@
