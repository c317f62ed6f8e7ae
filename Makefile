PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
STORAGE ?= $(HOME)/ray_results

.PHONY: demo test lint benchmark install-dev

# Tune the digits task, then train the winner on two DDP workers.
demo: .venv/digits.installed
	@name=demo-$$(date +%Y%m%d-%H%M%S); set -ex; \
	$(BIN)/raytrain tune digits storage="$(STORAGE)" name=$$name; \
	$(BIN)/raytrain fit "$(STORAGE)/$$name/best.toml" workers=2 cpus_per_worker=none \
		gpus_per_worker=0 precision=auto storage="$(STORAGE)" name=$$name-winner

test: install-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: install-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: .venv/benchmarks.installed
	$(BIN)/python benchmarks/compare.py

install-dev: .venv/dev.installed

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
