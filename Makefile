PYTHON ?= python3
BIN := .venv/bin
# A folder of public traces for the benchmarks; docs/benchmarks.md names them.
TRACES ?=

.PHONY: demo test lint test-install test-vm test-vm-full soak bench bench-kernel bench-speed deb clean

demo: .venv/runtime
	$(BIN)/dra simulate demo

test: .venv/dev
	$(BIN)/pytest -q -n auto

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-install:
	tests/install.sh --policy static

test-vm:
	tests/guest/run.sh

test-vm-full:
	tests/guest/run.sh --full

soak: .venv/dev
	DRA_FAULT_STEPS=1000000 $(BIN)/pytest -q -n auto -s tests/control/test_faults.py

bench: .venv/dev
	$(BIN)/python benchmarks/policies.py $(if $(TRACES),--traces $(TRACES))
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/paper.py

bench-kernel: .venv/dev
	tests/guest/run.sh systemd --quick --command true
	$(BIN)/pytest -q -s benchmarks/kernel/test_theory.py --import-mode=prepend
	$(BIN)/python benchmarks/kernel $(if $(TRACES),--traces $(TRACES))

bench-speed: .venv/dev
	$(BIN)/python benchmarks/speed.py

deb: .venv/dev
	deploy/debian/build.sh

clean:
	rm -rf .venv build dist

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/runtime
