# Needs only Python 3.11 to 3.13, and make. Everything is installed into .venv, at the tested versions.
# TensorFlow 2.21 has wheels for no other Python. By default, the first of these names that fits is used.
IS_SUPPORTED := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name $(IS_SUPPORTED) 2>/dev/null && echo $$name && exit; done; echo python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALL := $(PIP) --constraint constraints.txt
CHECK_VENV := $(BIN)/python $(IS_SUPPORTED) || { echo ".venv needs Python 3.11 to 3.13. Delete it, and run make again." >&2; exit 1; }
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
# TensorFlow keeps gigabytes of each area's graphs until its process ends, so the tests run in four turns.
CONFORMANCE := tests/decoding/test_conformance.py
WITHOUT_GRAPHS := tests/corpus tests/documents tests/memory
DECODING := tests/decoding tests/project
MODELS := tests/model tests/pictures tests/training
NATIVE := keras_transformer/engines/cpu/native
KERNELS := $(NATIVE)/_kernels.abi3.so

# TF Serving's version and flags are those of serving/Dockerfile.
SERVING_VERSION := $(shell sed -n 's|^FROM tensorflow/serving:||p' serving/Dockerfile)
SERVING_FLAGS := $(shell grep -o '"--[^"]*"' serving/Dockerfile)
SERVING_WHEELS := .venv/tensorflow-$(SERVING_VERSION)/done
SERVING_LOADER := .venv/tensorflow-$(SERVING_VERSION)/loader
IMAGE ?= tensorflow/serving:$(SERVING_VERSION)

.PHONY: demo check test lint format install protocol-test gpu-test arm-test serving-loader

demo: install
	$(BIN)/keras-transformer demo

check: lint $(KERNELS)
	$(PYTEST) -m quick

test: .venv/test.done .venv/node/done .venv/hugo/done $(SERVING_LOADER) lint $(KERNELS)
	$(PYTEST) $(CONFORMANCE) $(WITHOUT_GRAPHS)
	$(PYTEST) $(DECODING) --ignore=$(CONFORMANCE)
	$(PYTEST) $(MODELS)
	$(PYTEST) $(addprefix --ignore=,$(WITHOUT_GRAPHS) $(DECODING) $(MODELS))

# Checks that this machine's GPUs are found, that their update equals the CPU's, and how training scales.
gpu-test: .venv/check.done
	$(BIN)/python pipelines/gpu_test.py

# The native kernels on an emulated Arm processor. The script says what it needs.
arm-test: .venv/check.done
	tests/arm.sh

# $(call test-image,MODELS,FLAGS,TESTS) starts the image on a folder of models, and runs tests against it.
define test-image
set -e; \
id=$$(docker run --detach -p 127.0.0.1::8500 -p 127.0.0.1::8501 -v "$(CURDIR)/$(1):/models:ro" \
	-v "$(CURDIR)/serving:/etc/tensorflow-serving:ro" -e MODEL_NAME=ende $(IMAGE) $(2)); \
trap 'docker rm --force $$id >/dev/null' EXIT; \
export TEST_GRPC_ADDRESS=$$(docker port $$id 8500) TEST_REST_ADDRESS=$$(docker port $$id 8501); \
curl --silent --fail --noproxy '*' --retry 180 --retry-delay 1 --retry-all-errors \
	http://$$TEST_REST_ADDRESS/v1/models/ende || { docker logs $$id; exit 1; }; \
$(BIN)/pytest $(3)
endef

# The real TF Serving in Docker: the protocol on a toy model, then a real export with serving/'s own settings.
protocol-test: .venv/test.done
	rm -rf build/protocol && mkdir -p build/protocol/toy
	$(BIN)/python -m tests.server.support build/protocol/toy
	$(call test-image,build/protocol/toy,--monitoring_config_file=/models/monitoring.config,\
		tests/server/test_protocol.py tests/server/test_rest.py)
	$(BIN)/python -m tarfile --extract tests/trained_model.tar.xz build/protocol
	$(BIN)/keras-transformer export build/protocol/model build/protocol/real/ende
	$(call test-image,build/protocol/real,$(SERVING_FLAGS),tests/server/test_served_export.py)

lint: .venv/check.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/check.done
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

install: .venv/install.done $(KERNELS)

serving-loader: $(SERVING_LOADER)

$(BIN)/python:
	@$(PYTHON) $(IS_SUPPORTED) || { echo "TensorFlow 2.21 needs Python 3.11 to 3.13." \
		"Install one, and name it if need be: make PYTHON=/path/to/python3.13" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/install.done: setup.cfg constraints.txt | $(BIN)/python
	@$(CHECK_VENV)
	@echo "Installing into .venv. TensorFlow is large, so this takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

# pip builds the kernels too. This builds them again when they have changed, and passes without a compiler.
$(KERNELS): $(wildcard setup.py $(NATIVE)/c/*) | .venv/install.done
	$(BIN)/python setup.py --quiet build_ext --inplace --force

.venv/check.done: setup.cfg constraints.txt | $(BIN)/python
	@$(CHECK_VENV)
	$(INSTALL) --editable '.[check]'
	@touch $@ .venv/install.done

.venv/test.done: .venv/check.done
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[test]'
	@touch $@

# The real readers of translated sites and messages. Without npm or micromamba, their tests are skipped.
.venv/node/done: tests/documents/package.json | $(BIN)/python
	mkdir -p $(@D) && cp $< $(@D)
	if command -v npm >/dev/null; then \
		npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --loglevel error && touch $@; fi

# Debian 12's Hugo is too old: it gives a heading that has a link another id.
.venv/hugo/done: | $(BIN)/python
	if command -v micromamba >/dev/null; then \
		rm -rf $(@D) && micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge hugo=0.162.1 && touch $@; fi

# TensorFlow at the image's version, for its C++ headers and libraries.
$(SERVING_WHEELS): | $(BIN)/python
	rm -rf $(@D)
	$(PIP) --no-deps --no-compile --target $(@D) \
		tensorflow~=$(SERVING_VERSION) tensorflow-text~=$(SERVING_VERSION)
	@touch $@

# Runs an export as TF Serving does. Without Linux and a C++ compiler, its tests are skipped.
# The wheel is built with NDEBUG, which its headers must see too. -fPIC and -fvisibility-inlines-hidden keep
# the libraries on their own data and inline functions, which the program's copies would otherwise replace.
$(SERVING_LOADER): tests/server/loader.cc $(SERVING_WHEELS)
	if [ "$$(uname)" = Linux ] && command -v $(CXX) >/dev/null; then \
		$(CXX) -std=c++17 -O2 -DNDEBUG -fPIC -fvisibility-inlines-hidden -Wall $< -o $@ \
			-isystem $(@D)/tensorflow/include -L$(@D)/tensorflow -Wl,-rpath,'$$ORIGIN/tensorflow' \
			-l:libtensorflow_cc.so.2 -l:libtensorflow_framework.so.2; fi
