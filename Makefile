# Every target does its own set-up, in the ignored folders .venv and .tools.
# ARGS goes to the program that a target runs: make test ARGS="-k scatter".

PYTHON ?= python3
WORKERS ?= 2
VENV := .venv
BIN := $(VENV)/bin
HUGE := tests/ops/test_large.py
SUITES ?= $(sort $(dir $(wildcard tests/*/test_*.py))) $(wildcard tests/test_*.py) $(HUGE)
EMULATED ?= tests/test_host.py tests/devices/test_cpu_pool.py tests/devices/test_native_integers.py \
	tests/conformance

.PHONY: demo test test-full test-install test-aarch64 lint bench figures vulkan bytecode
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

# Clean environments on each Python. ARGS="--light 3.13" chooses fewer.
test-install: vulkan | $(BIN)/pip
	$(BIN)/python tools/check_install.py $(ARGS)

# An aarch64 Python under qemu-user. Status 3 says that a program is missing, and which.
# The stored profiles are those of GPUs, and their tests would only be slower here.
test-aarch64: | $(BIN)/pip
	@sh tools/install_aarch64.sh .tools/aarch64 $(BIN)/python || exit $$(($$? != 3)); \
	CUBELET_TEST_DEVICES=cpu .tools/aarch64/bin/python -m pytest -m "not full" -k "not profile" \
		$(EMULATED) $(ARGS)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The test extra comes first, because it fixes the release of PyTorch.
bench: $(VENV)/test.installed $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

# The same, and then what was measured replaces its rows in docs/performance.md.
figures: $(VENV)/test.installed $(VENV)/bench.installed
	@rm -f $(VENV)/figures.csv
	$(BIN)/python -m benchmarks --record $(VENV)/figures.csv $(ARGS)
	$(BIN)/python -m benchmarks.publish $(VENV)/figures.csv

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
