PYTHON ?= python3
BIN := .venv/bin

# The newest release of Python that llvmlite has wheels for.
NEWEST := 3.15
FRONT := tests/frontends tests/cli tests/loops/test_tracing.py tests/loops/test_generated.py tests/cases/test_idioms.py \
	tests/export/preload/test_python.py

.PHONY: demo test test-slow test-versions lint bench gpu

demo: .venv/.core
	$(BIN)/python examples/demo.py

# Many tests start a new Python, which should not have to compile the package again.
test: lint
	$(BIN)/python -m compileall -q motune
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

# The long sweeps: random programs, ONNX's node cases, the report in a browser, and AArch64 under an emulator.
test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# What depends on the versions of Python and of the libraries, on the newest and on the oldest that pyproject.toml allows.
# Unless NEWEST_PYTHON names that interpreter, micromamba gets it from conda-forge.
test-versions: .venv/.dev
	$(if $(NEWEST_PYTHON),,micromamba create --quiet --yes --prefix $(CURDIR)/.venv/python --channel conda-forge python=$(NEWEST))
	$(or $(NEWEST_PYTHON),.venv/python/bin/python) -m venv --clear .venv/newest
	.venv/newest/bin/pip install --quiet --editable '.[onnx,scipy]' pytest pytest-xdist hypothesis
	.venv/newest/bin/pytest -q -n 2 $(FRONT)
	$(PYTHON) -m venv --clear .venv/oldest
	$(BIN)/python .ci/oldest.py > .venv/oldest/floors.txt
	.venv/oldest/bin/pip install --quiet --constraint .venv/oldest/floors.txt --editable '.[onnx,scipy]' pytest pytest-xdist hypothesis
	.venv/oldest/bin/pytest -q -n 2 $(FRONT)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# OpenVINO brings a package that reports its use. OpenBLAS picks its own kernels only with these two variables unset.
bench: .venv/.bench
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

# It installs nothing, and uses the CuPy and the PyTorch that PYTHON has. With REQUIRE_GPU, a test that finds no GPU fails
# where it would skip.
gpu:
	REQUIRE_GPU=1 $(PYTHON) -m pytest -q tests/backends/cuda
	$(PYTHON) -m benchmarks.gpu

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.core
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
