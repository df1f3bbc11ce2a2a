PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
# The kernels to compile: see `scripts/build_kernels.py --help`.
TARGETS ?= local
EMULATED ?= emulated
BUILD := $(BIN)/python scripts/build_kernels.py
# pip would hide the compiler's progress, so the kernels are compiled apart.
INSTALL_EDITABLE := HIPFIRE_BUILD_TARGETS=none $(BIN)/python $(PIP_INSTALL) --editable
# NVIDIA cards need one more package.
NVIDIA_PACKAGE := $(if $(shell command -v nvidia-smi),cuda-bindings)
# The tests compare drafters with this. Its own requirements would bring in vision and audio packages.
DRAFTER_REFERENCE := speculators==0.9.0 hs-connectors

# `make install` keeps its own environment, and links the command into a folder on the PATH.
# It lies outside HIPFIRE_HOME, which a user may clear.
APP_DIR ?= $(HOME)/.local/lib/hipfire
ON_PATH = $(filter $(subst :, ,$(PATH)),$(HOME)/.local/bin $(HOME)/bin $(shell test -w /usr/local/bin && echo /usr/local/bin))
BINDIR ?= $(firstword $(ON_PATH) $(HOME)/.local/bin)

.PHONY: run test test-emulated test-windows lint format kernels install uninstall wheel clean

run: kernels
	@$(BIN)/hipfire run -m flash-next:tiny --no-think -t 0 --fixed-depth --no-stdin "Write close: Close the file."
	@echo
	@echo "That was flash-next:tiny, a built-in 12M-parameter Flash-Next drafting with its own MTP head."
	@echo "It writes Python-like code and knows no English. For a real model (a 724 MB download), run:"
	@echo '    $(BIN)/hipfire run "Why is the sky blue?"'
	@echo 'Give -m a GGUF path to run your own file. `make install` puts hipfire on your PATH.'

test: $(VENV)/dev.stamp
	@$(BUILD) $(TARGETS) cpu gfx1151
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-emulated: $(VENV)/dev.stamp
	@$(BUILD) usual
	$(BIN)/pytest -m "$(EMULATED)" --numprocesses auto --dist worksteal

# Wine has no GPU, so this wheel needs only the CPU's kernels.
test-windows: $(VENV)/run.stamp
	@$(BUILD) $(TARGETS) windows
	HIPFIRE_BUILD_TARGETS=windows $(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/windows .
	scripts/test_windows.sh build/windows $(PYTEST_FLAGS)

KERNEL_SOURCES = $(wildcard kernels/*.h kernels/*/*)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows hipfire_cli
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCES)

format: $(VENV)/dev.stamp
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(KERNEL_SOURCES)

kernels: $(VENV)/run.stamp
	@$(BUILD) $(TARGETS)

install: kernels
	$(PYTHON) -m venv "$(APP_DIR)"
	HIPFIRE_BUILD_TARGETS="$(TARGETS)" "$(APP_DIR)/bin/python" $(PIP_INSTALL) ".[serve]" $(NVIDIA_PACKAGE)
	mkdir -p "$(BINDIR)"
	ln -sf "$(APP_DIR)/bin/hipfire" "$(BINDIR)/hipfire"
	@case ":$$PATH:" in *":$(BINDIR):"*) ;; *) echo "Add $(BINDIR) to your PATH to run hipfire.";; esac

# Models, cards and caches stay.
VENV_ENTRIES := bin|include|lib|lib64|share|pyvenv.cfg|.gitignore
uninstall:
	@if [ -x "$(APP_DIR)/bin/hipfire" ]; then "$(APP_DIR)/bin/hipfire" stop || true; fi
	@for link in $(foreach folder,$(filter-out $(BINDIR),$(ON_PATH)),"$(folder)/hipfire") "$(BINDIR)/hipfire"; do \
		if [ "$$(readlink "$$link")" = "$(APP_DIR)/bin/hipfire" ]; then rm "$$link" && echo "Removed $$link."; fi; done
	@if [ ! -x "$(APP_DIR)/bin/hipfire" ]; then echo "hipfire is not installed in $(APP_DIR)."; \
	elif ls -A "$(APP_DIR)" | grep -qvxE '$(VENV_ENTRIES)' || [ "$$(basename "$(APP_DIR)")" != hipfire ]; then \
		"$(APP_DIR)/bin/python" -m pip uninstall --yes --quiet hipfire-cli && \
		echo "Removed hipfire from $(APP_DIR). The folder stays, since it may hold other things."; \
	else rm -r "$(APP_DIR)" && echo "Removed $(APP_DIR)."; fi

wheel: $(VENV)/dev.stamp
	@$(BUILD) all windows
	HIPFIRE_BUILD_TARGETS=all $(BIN)/hatchling build -t wheel
	HIPFIRE_BUILD_TARGETS="all windows" $(BIN)/hatchling build -t wheel

clean:
	rm -rf $(VENV) build dist hipfire_cli/_kernels

$(VENV)/run.stamp: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("hipfire needs Python 3.11 or later: make PYTHON=python3.12")'
	@echo "Setting up $(VENV). This takes about a minute, once." >&2
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL_EDITABLE) ".[kernels]" $(NVIDIA_PACKAGE) </dev/null
	@touch $@

# Little of these packages is ever imported, and compiling all of it would take most of the installation's time.
$(VENV)/dev.stamp: $(VENV)/run.stamp
	@$(INSTALL_EDITABLE) ".[dev]" --no-compile </dev/null
	@$(BIN)/python $(PIP_INSTALL) --no-compile --no-deps $(DRAFTER_REFERENCE) </dev/null
	@touch $@
