# Every target does its own set-up, in the ignored folders .venv and .tools.
# ARGS goes to the program that a target runs: make test ARGS="-k scatter".

PYTHON ?= python3
WORKERS ?= 2
VENV := .venv
BIN := $(VENV)/bin
HUGE := tests/ops/test_large.py
SUITES ?= $(sort $(dir $(wildcard tests/*/test_*.py))) $(wildcard tests/test_*.py) $(HUGE)

.PHONY: demo test test-full lint bench vulkan bytecode
# Two runs of pip must never share the venv.
.NOTPARALLEL:

demo: $(VENV)/examples.installed
	$(BIN)/python examples/kmeans.py $(ARGS)

test: lint vulkan bytecode
	$(BIN)/python -m pytest -n $(WORKERS) -m "not full" $(ARGS)

# A process keeps the kernels that it compiled, gigabytes in all, so each suite gets new ones.
# The tests of huge tensors then have the memory to themselves. Status 5 says that ARGS chose none.
test-full: lint vulkan bytecode
	@failed=; \
	run() { echo "== $$1"; $(BIN)/python -m pytest "$$@" $(ARGS) || [ $$? = 5 ] || failed="$$failed $$1"; }; \
	for suite in $(filter-out $(HUGE),$(SUITES)); do run $$suite -n $(WORKERS) --ignore $(HUGE); done; \
	for suite in $(filter $(HUGE),$(SUITES)); do run $$suite; done; \
	[ -z "$$failed" ] || { echo "failed:$$failed"; exit 1; }

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The test extra comes first, because it fixes the release of PyTorch.
bench: $(VENV)/test.installed $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

# Many tests start a process, which is slow where Python is told to write no bytecode itself.
bytecode: $(VENV)/test.installed
	@$(BIN)/python -m compileall -q src

vulkan:
	@sh tools/install_vulkan.sh .tools/vulkan

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	"Cubelet needs Python 3.11 or later; name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
