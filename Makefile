PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test test-slow test-floors lint benchmark clean

demo: $(VENV)/.base
	mkdir -p build
	$(BIN)/lowerdeck compile examples/quantised_conv.json -o build/quantised_conv.vmfb
	$(BIN)/lowerdeck run build/quantised_conv.vmfb
	$(BIN)/lowerdeck compile examples/tagger.mlmodelc -o build/tagger.vmfb
	$(BIN)/lowerdeck run build/tagger.vmfb
	$(BIN)/lowerdeck check examples/quantised_conv.json examples/tagger.mlmodelc

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n auto -m slow

test-floors:
	PYTHON=$(PYTHON) scripts/try_floors.sh build/floors

lint: $(VENV)/.dev
	scripts/lint.sh

# OpenVINO's one other dependency is its telemetry, so it is in no extra.
benchmark: $(VENV)/.dev
	$(BIN)/pip install -q -c constraints.txt --no-deps openvino
	$(BIN)/python scripts/bench/benchmark.py

clean:
	rm -rf $(VENV) build *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@ $(VENV)/.base
