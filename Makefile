PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-optimized lint docs notebooks bench accelerator

demo: .venv/examples.installed
	$(BIN)/python examples/escape_a_saddle.py

test: .venv/test.installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/test.installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

# The tests whose results hang on rounding, with the compiler settings that users have.
DELICATE := tests/losses/test_values.py tests/optimizers tests/transforms/test_compression.py \
	tests/transforms/test_corners.py tests/curvature/test_eigenpairs.py \
	tests/solvers/test_fitting.py tests/solvers/test_verdicts.py

test-optimized: .venv/test.installed
	$(BIN)/pytest -q -n 2 --dist loadfile --optimized $(DELICATE)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Sphinx warns only about the pages that it reads, so it must read them all.
docs: .venv/docs.installed
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

# To store fresh outputs: make notebooks FLAGS=--inplace
notebooks: .venv/notebooks.installed
	for notebook in notebooks/*.ipynb; do \
		$(BIN)/jupyter-execute --timeout 600 $(FLAGS) $$notebook || exit 1; \
	done

# One suite alone: make bench SUITES=fit
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(SUITES)

# On whichever backend JAX finds. For a GPU, first: .venv/bin/pip install "jax[cuda13]"
accelerator: .venv/test.installed .venv/pretrained.installed
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -q -n auto --maxprocesses 12 --optimized \
		tests/losses/test_values.py tests/optimizers/test_like_optax.py tests/training/test_fit.py \
		tests/curvature/test_eigenpairs.py tests/solvers/test_roots.py
	$(BIN)/python -m benchmarks.optimizers adam
	$(BIN)/python -m benchmarks.convergence physics

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
