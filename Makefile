PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
INSTALLED_FOR_DEMO := .venv/installed-for-demo
# The tests run each of these releases of snnlab, so each gets a folder of its own.
SNNLAB := 0.1.1 0.28.2

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint spec bench

demo: $(INSTALLED_FOR_DEMO)
	$(BIN)/python examples/demo.py

# `make test ONLY=tests/rules` runs just those tests, without the linters.
test: $(if $(ONLY),$(INSTALLED),lint)
	$(BIN)/pytest -q -n 2 --dist loadgroup $(ONLY)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Regenerates the JSON Schema, the conformance files and the tables of algorithms.
spec: $(INSTALLED)
	$(BIN)/python -m spec.generate
	$(BIN)/python -m spec.tables

# About half an hour, on a quiet Linux machine with 16 GB of memory and as much of free disk.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed --chart docs/figures.svg

$(INSTALLED_FOR_DEMO): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt -e '.[torch,onnxruntime]'
	touch $@

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	for version in $(SNNLAB); do \
	  $(BIN)/python -m pip install --quiet --no-deps --upgrade \
	    --target .venv/snnlab/$$version snnlab==$$version || exit; \
	done
	touch $@
