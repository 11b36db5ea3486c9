# `make train ARGS="train.steps=20"` and `make test ARGS="-k moe"` pass arguments on.
ARGS ?=
BIN := .venv/bin
READY := .venv/.ready

# A file's tests share their ranks and fixtures, so each file stays on one worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# Without cached bytecode, every process spends ten seconds compiling torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup train test test-full test-gpu test-ascend lint qualify tables wheels

help:
	@echo "make train        train the default recipe"
	@echo "make test         run the tests"
	@echo "make test-full    add the layout matrices, the soak and the packaging tests"
	@echo "make test-gpu     run the tests with compiled kernels on a CUDA GPU"
	@echo "make test-ascend  run the Ascend kernels' tests in PTO-ISA's simulator"
	@echo "make qualify      run and record every check and benchmark that this device lacks"
	@echo "make tables       rewrite the manual's tables from those results"
	@echo "make wheels       fetch what make qualify needs on a machine without a network"
	@echo "make lint         run ruff, mypy, import-linter, clang-format and clang-tidy"
	@echo "make setup        only build .venv, which the others do when it is missing"

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@sh tools/setup_venv.sh
	@touch $@

train: $(READY)
	@exec $(BIN)/tileweave train $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-full: $(READY)
	$(PYTEST) --full $(ARGS)

test-gpu: $(READY)
	@$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'make test-gpu needs a CUDA GPU; make test runs without one')"
	$(BIN)/pytest --full -m "gpu or not full" $(ARGS)

test-ascend: $(READY)
	@sh tools/test_ascend.sh env $(PYTEST) $(ARGS)

# These two never build .venv, so they need no network.
qualify:
	@exec sh tools/qualify.sh $(ARGS)

tables:
	@sh tools/qualify.sh --tables

wheels: $(READY)
	rm -rf .wheels
	$(BIN)/python -m pip wheel --quiet --no-deps -c constraints.txt -r tools/wheels.txt -w .wheels

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python tools/lint_native.py
