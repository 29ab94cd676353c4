PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
INSTALLED_FOR_DEMO := .venv/installed-for-demo
# The tests run each of these releases of snnlab, so each gets a folder of its own.
SNNLAB := 0.1.1 0.28.2
LOWEST := .envs/lowest
NEWEST_PYTHON := .envs/newest-python

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-lowest test-newest-python lint spec bench

demo: $(INSTALLED_FOR_DEMO)
	$(BIN)/python examples/demo.py

# `make test ONLY=tests/rules` runs just those tests, without the linters.
test: $(if $(ONLY),$(INSTALLED),lint)
	$(BIN)/pytest -q -n 2 --dist loadgroup $(ONLY)

# These two need micromamba, and take ONLY too. tests/left_out.toml lists what they can't run.
test-lowest: $(LOWEST)/installed
test-newest-python: $(NEWEST_PYTHON)/installed
test-lowest test-newest-python:
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" $(<D)/bin/pytest -q -n 2 --dist loadgroup -p tests.left_out $(ONLY)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Regenerates the JSON Schema, the conformance files and the tables of algorithms.
spec: $(INSTALLED)
	$(BIN)/python -m spec.generate
	$(BIN)/python -m spec.tables

# About 35 minutes, on a quiet Linux machine with 16 GB of memory and as much of free disk.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed --chart docs/figures.svg

$(INSTALLED_FOR_DEMO): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt -e '.[torch,onnxruntime]'
	touch $@

$(INSTALLED): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	$(install-snnlab)
	touch $@

# The release of torchao that the tests use needs a newer torch.
$(LOWEST)/installed: pyproject.toml requirements-dev.txt requirements-lowest.txt .ci/lowest.py
	$(call create,3.11,$(shell $(PYTHON) .ci/lowest.py | sed -n 's/^torch==//p'))
	$(PYTHON) .ci/lowest.py > $(@D)/requirements.txt
	$(call install,$(@D)/requirements.txt,torchao)
	$(install-snnlab)
	touch $@

$(NEWEST_PYTHON)/installed: pyproject.toml requirements-dev.txt
	$(call create,3.14,*)
	$(call install,requirements-dev.txt)
	$(install-snnlab)
	touch $@

# Makes an environment with this Python and this torch. conda-forge has its CPU builds.
define create
rm -rf $(@D)
micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels \
  --channel conda-forge python=$(1) 'pytorch=$(2)=cpu*' pip uv seaweedfs=4.18
endef

# Installs these requirements, less these packages. torch is there, and only benchmarks use ztensor.
define install
printf '%s\n' torch ztensor $(2) > $(@D)/excludes.txt
$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --excludes $(@D)/excludes.txt -r $(1) -e .
endef

define install-snnlab
for version in $(SNNLAB); do \
  $(@D)/bin/python -m pip install --quiet --no-deps --upgrade \
    --target $(@D)/snnlab/$$version snnlab==$$version || exit; \
done
endef
