PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint gpu-check bench bench-all

demo: .venv/.installed
	$(BIN)/evoprune demo

# The tests start many processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile the source anew.
test: .venv/.installed-test
	$(BIN)/python -m compileall -q evoprune service workers pruning migrations
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: .venv/.installed-lint build/linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd build/linked && ../../$(BIN)/lint-imports --config ../../pyproject.toml

# mypy and import-linter read folders, not the build's mapping of them, so they get the installed layout as links.
build/linked:
	mkdir -p $@/evoprune
	cd $@/evoprune && ln -s ../../../evoprune/*.py $(addprefix ../../../,service workers pruning migrations) .

# It installs nothing, since a machine with GPUs may have no network. It takes .venv if that is there, or else PYTHON.
gpu-check: build/linked build/linked/evoprune.dist-info/METADATA
	PYTHONPATH="$(CURDIR)/build/linked:$(CURDIR)" $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -P -m benchmarks.devices.check

# Reports state evoprune's version, which is otherwise known only once it is installed.
build/linked/evoprune.dist-info/METADATA: pyproject.toml | build/linked
	mkdir -p $(@D)
	printf 'Name: evoprune\nVersion: %s\n' $$(sed -n 's/^version = "\(.*\)"/\1/p' $<) > $@

bench: .venv/.installed-bench
	$(if $(WORKLOADS),,$(error Give the workloads folder: make bench WORKLOADS=DIR. See docs/benchmarks.md))
	$(BIN)/python -m benchmarks.peers "$(WORKLOADS)" $(if $(QUICK),--quick)

bench-all: bench
	$(BIN)/python -m benchmarks.defaults "$(WORKLOADS)"
	$(BIN)/python -m benchmarks.coverage
	$(BIN)/python -m benchmarks.retraining "$(WORKLOADS)"
	$(BIN)/python -m benchmarks.pretrained "$(WORKLOADS)"
	$(BIN)/python -m benchmarks.speed "$(WORKLOADS)"
	$(BIN)/python -m benchmarks.quantization "$(WORKLOADS)"
	$(BIN)/python -m benchmarks.unlabelled "$(WORKLOADS)"
	$(BIN)/python -m benchmarks.devices "$(WORKLOADS)"
	$(BIN)/python -m benchmarks.service
	$(BIN)/python -m benchmarks.projection

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	@touch $@ .venv/.installed
