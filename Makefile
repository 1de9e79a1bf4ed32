# Each target sets up what it needs in .venv, and installs this checkout there.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
unexport PYTHONDONTWRITEBYTECODE
PIP := $(VENV)/bin/python -m pip install --quiet

# Most tests wait more than they work, and so run side by side. This one needs every core.
EMULATED := tests/rdma/test_softroce.py
OLDEST := -n 4 tests/cluster tests/test_mooncake.py tests/test_transfers.py tests/test_kvcache.py

.NOTPARALLEL:
.PHONY: demo test lint proof bench soak test-oldest test-frameworks test-wheel wheel gpu-kit ptx install clean

demo: install
	$(VENV)/bin/pyxfer demo $(ARGS)

test: $(VENV)/.test-tools install
	tools/debian_packages.sh $$(sed 's/#.*//' tests/debian-packages.txt)
ifdef ARGS
	$(VENV)/bin/pytest $(ARGS)
else
	$(VENV)/bin/pytest -n 4 --dist worksteal --durations 15 --ignore $(EMULATED)
	$(VENV)/bin/pytest $(EMULATED)
endif

lint: $(VENV)/.test-tools install
	tools/debian_packages.sh clang-format clang-tidy
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	git ls-files '*.c' '*.h' '*.cu' | xargs clang-format --dry-run --Werror
	find csrc -name '*.c' | xargs -P "$$(nproc)" -n 4 clang-tidy --quiet -p build/wheel

proof: $(VENV)/.test-tools install
	tools/debian_packages.sh clang libclang-rt-dev llvm libibverbs-dev iproute2
	$(VENV)/bin/python tests/proof/run.py $(ARGS)

bench: $(VENV)/.bench-tools install
	tools/debian_packages.sh ibverbs-providers fio
	$(VENV)/bin/python benchmarks/run.py $(ARGS)

soak: $(VENV)/.test-tools install
	$(VENV)/bin/python tests/chaos.py --seconds 600 $(ARGS)

# Each `>=` of a dependency becomes `==`, in a folder that Python searches first. torch is left out.
test-oldest: $(VENV)/.test-tools install
	tools/debian_packages.sh etcd-server redis-server
	$(PIP) --upgrade --target build/oldest $$(sed -n '/^dependencies/,/^\[project.scripts/p' \
		pyproject.toml | grep -oP '\w+>=[\d.]+' | grep -v ^torch | sed 's/>/=/')
	PYTHONPATH=$(abspath build/oldest) $(VENV)/bin/pytest $(or $(ARGS),$(OLDEST))

test-frameworks:
	tools/debian_packages.sh iproute2
	tests/frameworks/run.sh $(ARGS)

# It is built from the sdist, so from what is committed. auditwheel only checks it and sets its tag.
wheel: $(VENV)/.test-tools
	rm -rf build/dist dist
	$(VENV)/bin/python -m build --no-isolation --outdir build/dist
	$(VENV)/bin/auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

test-wheel: wheel
	tools/debian_packages.sh ibverbs-providers
	tests/wheel/run.sh dist/*.whl $(or $(ARGS),$(PYTHON))

# Mooncake needs these libraries, and the kit carries them for a machine that lacks them.
gpu-kit: $(VENV)/.build-tools
	tools/debian_packages.sh ibverbs-providers libcurl4 libnuma1
	$(VENV)/bin/python tools/gpu_kit/build.py

ptx:
	csrc/memory/cuda/make_ptx.sh

install: $(VENV)/.build-tools
	$(PIP) --no-build-isolation --config-settings=build-dir=build/wheel .

clean:
	rm -rf build dist $(VENV)

$(VENV)/.build-tools: pyproject.toml
	command -v $(CC) >/dev/null || tools/debian_packages.sh gcc libc6-dev
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || tools/debian_packages.sh python3-venv
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'meson-python>=0.18' 'meson>=1.1' 'cffi>=1.16' ninja patchelf
	touch $@

# Compiling all of torch and transformers would take longer than the tests that use them.
$(VENV)/.test-tools: tests/requirements.txt $(VENV)/.build-tools
	$(PIP) --no-compile -r $<
	touch $@

# NIXL asks for torch, which it does not need for host memory.
$(VENV)/.bench-tools: benchmarks/requirements.txt $(VENV)/.build-tools
	$(PIP) -r $<
	$(PIP) mooncake-transfer-engine-non-cuda || echo "Mooncake is left out."
	$(PIP) --no-deps nixl-cu12 || echo "NIXL is left out."
	touch $@
