# `make train ARGS="train.steps=20"` and `make test ARGS="-k moe"` pass arguments on.
ARGS ?=
BIN := .venv/bin
READY := .venv/.ready

# A file's tests share their ranks and fixtures, so each file stays on one worker.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# Without cached bytecode, every process spends ten seconds compiling torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help setup train test test-full test-gpu lint

help:
	@echo "make train      train the default recipe"
	@echo "make test       run the tests"
	@echo "make test-full  add the layout matrices, the soak and the packaging tests"
	@echo "make test-gpu   run the tests with compiled kernels on a CUDA GPU"
	@echo "make lint       run ruff, mypy, import-linter, clang-format and clang-tidy"
	@echo "make setup      only build .venv, which the others do when it is missing"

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

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python tools/lint_native.py
