PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
PINS := requirements/dev.txt
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode
BINDINGS := .tools/tensorrt-bindings

export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/servers/bin:$(PATH)
# Every task starts a process, and compiling its imports each time would triple the wait.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pins

demo: .venv/local
	$(BIN)/calibrant demo

test: lint $(BINDINGS)/ready
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pins: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11 \
		--extra dev pyproject.toml --output-file $(PINS)
	docker/pin.sh

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint $(PINS) uv

.venv/local .venv/dev: pyproject.toml $(PINS) | $(BIN)/uv
	$(INSTALL) --constraint $(PINS) --editable '.[$(@F)]'
	@touch $@

# The tests check the builder's calls against classic TensorRT's own bindings, which exist for Linux x86-64.
$(BINDINGS)/ready: Makefile | $(BIN)/uv
ifeq ($(shell uname -sm),Linux x86_64)
	$(INSTALL) --no-deps --target $(BINDINGS)/8.6 tensorrt-bindings==8.6.1
	$(INSTALL) --no-deps --target $(BINDINGS)/10.4 tensorrt-cu12-bindings==10.4.0
	$(INSTALL) --no-deps --target $(BINDINGS)/11.4 tensorrt-cu13-bindings==11.4.0.106
endif
	@mkdir -p $(@D) && touch $@
