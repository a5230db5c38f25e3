PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-optimized lint docs notebooks bench accelerator

demo: .venv/examples.installed
	$(BIN)/python examples/escape_a_saddle.py

test: .venv/test.installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs.installed
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

# To store fresh outputs: make notebooks FLAGS=--inplace
notebooks: .venv/notebooks.installed
	for notebook in notebooks/*.ipynb; do \
		$(BIN)/jupyter-execute --timeout 600 $(FLAGS) $$notebook || exit 1; \
	done

# One suite alone: make bench SUITES=fit
bench: .venv/bench.installed
	$(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
