# Each target sets up what it needs. uv finds or fetches the Python that .python-version names.
UV := $(or $(shell command -v uv),$(CURDIR)/.venv-uv/bin/uv)
INSTALL := "$(UV)" pip install --quiet
BIN := .venv/bin
export PYTHONDONTWRITEBYTECODE :=  # without cached bytecode, imports take three times as long
TEST_ENVIRONMENT := .venv/.test .venv-oracle/.installed .venv-arc/.installed

.PHONY: demo check setup test test-fast lint bench bench-detection fuzz docs clean

demo: .venv/.runtime
	$(BIN)/vecheck demo

# make check FILE=prediction.h5ad CONTRACT=T1:val
check: .venv/.runtime
	$(BIN)/vecheck check $(if $(FILE),"$(FILE)") $(if $(CONTRACT),-c "$(CONTRACT)")

setup: $(TEST_ENVIRONMENT) .venv/.lint

# xdist fills the cores, so BLAS and OpenMP get one thread.
test: $(TEST_ENVIRONMENT)
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal $(ARGS)

test-fast:
	$(MAKE) test ARGS='-m "not slow and not browser" $(ARGS)'

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=$(wildcard build/__editable__.*) $(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# make bench ONLY="check metrics". Inputs are kept in .bench. The timed commands run in a plain install, as users have
# it: numpy imports pytest, and anndata imports Dask, wherever those are installed.
bench: $(TEST_ENVIRONMENT) .venv-bench/pyvenv.cfg
	$(INSTALL) --compile-bytecode --python .venv-bench . --reinstall-package vecheck
	$(BIN)/python -m tests.benchmarks $(ONLY)

bench-detection: .venv/.test
	$(BIN)/python -m tests.detection_benchmark $(ONLY)

fuzz: $(TEST_ENVIRONMENT)
	VECHECK_FUZZ_CASES=4000 $(BIN)/pytest -q -s tests/hdf5/test_fuzz.py

docs: .venv/.runtime
	$(BIN)/python -m docs.reference
	$(BIN)/python docs/screenshot.py docs/report.svg
	$(BIN)/python -m docs.examples

clean:
	rm -rf .venv* .bench build *.egg-info

# python3 runs outside the clone, because a version manager would refuse a .python-version that it has not installed.
.venv-uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/pip install --quiet uv

.venv/pyvenv.cfg .venv-oracle/pyvenv.cfg .venv-arc/pyvenv.cfg .venv-bench/pyvenv.cfg: .python-version \
		| $(if $(shell command -v uv),,.venv-uv/bin/uv)
	"$(UV)" venv --quiet --clear $(@D)

# A strict editable install is a tree of links in build/, arranged as in a wheel, which mypy and import-linter can read.
# A new file changes its directory's time, so the links are made again.
.venv/.runtime: pyproject.toml .venv/pyvenv.cfg $(shell find validator schemas fixtures -type d ! -name __pycache__)
	rm -rf build
	$(INSTALL) --python .venv --editable . --reinstall-package vecheck --config-setting editable_mode=strict
	touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml .venv/pyvenv.cfg | .venv/.runtime
	$(INSTALL) --python .venv --group $*
	touch $@

.venv-oracle/.installed: tests/oracle/requirements.txt .venv-oracle/pyvenv.cfg
	$(INSTALL) --python .venv-oracle --requirements $<
	touch $@

.venv-arc/.installed: tests/oracle/arc-requirements.txt tests/oracle/arc-excludes.txt .venv-arc/pyvenv.cfg
	$(INSTALL) --python .venv-arc --requirements $< --excludes $(word 2,$^)
	touch $@
