# Each command sets up .venv first if necessary. Pass options as in: make test ARGS="-k accuracy"
PYTHON ?= python3
FASTLOGIT_REQUIRE_C ?= 1
export FASTLOGIT_REQUIRE_C

BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(shell find csrc -name '*.[ch]' -o -name '*.py')

.PHONY: example test test-quick bench lint

example: .venv/package
	$(BIN)/python examples/train_sgd.py $(ARGS)

test: .venv/extra-test
	$(BIN)/python -m pytest $(ARGS)

test-quick: .venv/extra-test
	$(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile --quick-subset $(ARGS)

bench: ARGS ?= --quick
bench: .venv/extra-bench
	$(BIN)/python -m pytest bench $(ARGS)

lint: .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/package: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/extra-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@ .venv/package
