# The front door to the CMake build. `make help` lists the targets.

BUILD ?= build
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
ARGS ?=
PYTHON ?= /usr/bin/python3
JOBS ?= $(shell nproc)

MAKEFLAGS += --no-print-directory
export PYTHONDONTWRITEBYTECODE = 1

# $(call build,MORE_CMAKE_FLAGS)
define build
	@cmake -B $(BUILD) --log-level=WARNING $(1) $(CMAKE_FLAGS) \
		$$(test ! -e $(BUILD)/CMakeCache.txt && command -v ninja >/dev/null && echo -GNinja) || \
		{ echo "If a tool or library is missing, \`scripts/install-deps core\` installs it."; exit 1; }
	@cmake --build $(BUILD) --parallel $(JOBS)
endef

.PHONY: all demo test programs stress interop bench install package dist test-dist test-minimal test-arm64 lint interface format clean help
.NOTPARALLEL:

all: ## Build build/bin/roi, which works in place
	$(call build,-DROI_LTO=ON -DROI_ASSERT=OFF)

demo: needs-demo all ## Run a stock client and server over roi
	@scripts/demo $(BUILD)/bin/roi

test: needs-test with-tests ## Run the tests; ARGS go to pytest
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(PYTHON) -m pytest tests/programs --build=$(BUILD) -n $(JOBS) $(ARGS)

programs: needs-programs with-tests ## Run real software from Debian and conda-forge, and check its data
	$(PYTHON) -m pytest tests/programs --build=$(BUILD) -m program -v $(ARGS)

stress: needs-test all ## Run the stock programs 50 times each, then again with every core busy
	$(PYTHON) -m pytest --build=$(BUILD) tests/programs/test_stock_programs.py --repeat=50 $(ARGS)
	$(PYTHON) -m pytest --build=$(BUILD) tests/programs/test_stock_programs.py --repeat=50 --busy $(ARGS)

interop: needs-interop with-tests ## Test against the kernel's siw and rxe in a guest; needs root
	BUILD=$(BUILD) $(PYTHON) -m pytest tests/interop $(ARGS)

bench: needs-bench all ## Compare with UCX, libfabric and the machine's limits; try ARGS=--help
	@cmake --build $(BUILD) --target bench_programs
	$(PYTHON) -m bench --build=$(BUILD) $(ARGS)

install: all ## Install under PREFIX, by default /usr/local
	cmake --install $(BUILD) --prefix "$(PREFIX)"

package: needs-package all ## Make a .deb in the build directory
	cd $(BUILD) && rm -f roi_*.deb && cpack

dist: needs-dist ## Make a tarball that runs on any Linux with glibc 2.28; needs Debian 12 and micromamba
	JOBS=$(JOBS) scripts/dist $(BUILD) $(CMAKE_FLAGS)

test-dist: needs-test-dist all dist ## Try the tarball on the oldest and newest Debian, and the other routes; needs root
	BUILD=$(BUILD) $(PYTHON) -m pytest tests/dist $(ARGS)

test-minimal: needs-minimal package ## Try the .deb and a fresh clone on a minimal Debian; needs root
	scripts/test-minimal $(BUILD)/roi_*.deb $(BUILD)/minimal $(ARGS)

test-arm64: needs-arm64 ## Cross-compile for arm64, and run the engine's tests under qemu-user
	JOBS=$(JOBS) scripts/test-arm64 $(BUILD)/arm64 $(ARGS)

lint: needs-lint ## Check formatting, static analysis and layering
	scripts/lint $(BUILD)/lint

interface: needs-lint all ## Record libroi's ABI and the reference pages, after a change to headers or settings
	scripts/abi record
	scripts/reference record
	scripts/settings-page $(BUILD)/bin/roi >docs/settings.md

format: ## Format the C code
	git ls-files -z '*.[ch]' | xargs -0 clang-format -i

clean: ## Remove the build directory
	rm -rf $(BUILD)

help:
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

.PHONY: with-tests
with-tests:
	$(call build,-DROI_LTO=ON -DROI_TESTS=ON -DROI_ASSERT=ON)

needs-%:
	@scripts/install-deps $*
