# Every target creates the environment in .venv first. To use one that you already have, such as
# the conda environment of environment.yml, activate it and add BIN= to the command.
PYTHON ?= python3
BIN ?= .venv/bin/
READY := $(if $(BIN),$(BIN)installed)

.PHONY: install demo lab test test-slurm test-lowest gpu-check bench lint types suite unit nbval figures notebooks

install: $(READY)

.venv/bin/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --editable '.[test]'
	@touch $@

demo: $(READY)
	$(BIN)mbdg-repro reproduce 00_quickstart --profile laptop --output outputs/demo

lab: $(READY)
	$(BIN)jupyter-lab --ServerApp.root_dir=. notebooks/index.ipynb

test: lint
	$(MAKE) -j 2 types suite

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .

types: $(READY)
	$(BIN)mypy

# `unit` and `nbval` in one go. The notebooks are short and come last, so no core waits at the end.
suite: $(READY)
	$(BIN)pytest -p warm -n 2 --dist loadscope --no-loadscope-reorder \
		--nbval --nbval-current-env tests notebooks

unit: $(READY)
	$(BIN)pytest -p warm -n 2 tests

# Needs Debian's slurmctld, slurmd, slurm-client and munge. The cluster is private, and on loopback.
test-slurm: $(READY)
	$(BIN)pytest tests/experiments/test_slurm.py --slurm

# The tests, in a second environment with the oldest version of each dependency that we allow.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install uv
	.venv-lowest/bin/uv pip install --python .venv-lowest --resolution lowest-direct \
		--only-binary :all: --no-binary mbdg-repro --editable '.[test]'
	.venv-lowest/bin/pytest -p warm -n 2 tests

# Does the package work on this machine's GPU? It needs no network, and not the package installed.
DEVICE ?= cuda
gpu-check: $(READY)
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(BIN)python benchmarks/gpu_check.py --device $(DEVICE)

nbval: $(READY)
	OMP_NUM_THREADS=1 $(BIN)pytest -p warm -n 2 --dist loadscope --nbval --nbval-current-env notebooks

# Add DOMAINBED=path/to/a/checkout to time that too.
bench: $(READY)
	$(BIN)python benchmarks/speed.py $(if $(DOMAINBED),--domainbed "$(DOMAINBED)")

# Train what the records lack, and rewrite figures/.
figures: $(READY)
	$(BIN)mbdg-repro reproduce --profile laptop

# Save the notebooks with the outputs that the records in figures/ give.
notebooks: $(READY)
	$(BIN)python notebooks/refresh.py
