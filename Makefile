PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench gpu

demo: .venv/.core
	$(BIN)/python examples/demo.py

# Many tests start a new Python, which should not have to compile the package again.
test: lint
	$(BIN)/python -m compileall -q motune
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenVINO brings a package that reports its use. OpenBLAS picks its own kernels only with these two variables unset.
bench: .venv/.bench
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

# With REQUIRE_GPU, a test that finds no GPU fails where it would skip.
gpu: .venv/.dev .venv/.bench .venv/.cuda
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	REQUIRE_GPU=1 $(BIN)/pytest -q tests/backends/cuda
	$(BIN)/python -m benchmarks --only gpu

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench .venv/.cuda: .venv/.%: .venv/.core
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
