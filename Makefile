PYTHON ?= python3
BIN := .venv/bin
# Most tests wait rather than compute, so more workers than cores still pay.
WORKERS ?= 4

.PHONY: install demo demo-ui test test-go quick lint docs matrix bench chaos chaos-cluster brokers

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# Quick when nothing changed. It also links new source files into the editable install.
install: $(BIN)/uv
	@$(BIN)/uv sync --quiet --all-extras --inexact --python $(BIN)/python

demo: install
	$(BIN)/python $(if $(URL),examples/orders.py $(URL),examples/crash.py)

demo-ui: install
	cd examples && ../$(BIN)/python -m shop.demo

test: install
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

# headrace beside a service on Go's Watermill. It needs Go.
test-go: install
	$(BIN)/pytest tests/go/test_*.py $(ARGS)

# Without cached bytecode, each worker spends seconds rewriting the same asserts.
quick: export PYTHONDONTWRITEBYTECODE =
quick: install
	$(BIN)/pytest -n $(WORKERS) --quick $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_imports.py

docs: install
	$(BIN)/mkdocs build --strict

matrix: install
	.ci/matrix

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-cluster: install
	$(BIN)/python -m tests.chaos --backend kafka-cluster --faults 4 --messages 20000 $(ARGS)

brokers: install
	@$(BIN)/python -m tests.support.brokers
