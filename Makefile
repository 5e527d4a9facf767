# Needs only Python 3.11 or later, and make. Everything is installed into .venv, at the tested versions.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

# The quick tests: the layers, the search, files in and out, and the manual against the code. A file listed
# here must not import PyTorch or JAX. Mark a test in one `slow` to leave it to `make test`.
QUICK := tests/corpus tests/documents/test_formats.py tests/documents/test_markup.py \
	tests/model/test_layers.py tests/model/test_transformer.py tests/model/test_cache.py \
	tests/decoding/test_beam_search.py tests/decoding/test_tokenizer.py tests/project/test_reference.py

.PHONY: demo check test lint format install protocol-test

demo: install
	$(BIN)/keras-transformer demo

check: lint
	$(PYTEST) -m 'not slow' $(QUICK)

test: .venv/test.done lint
	$(PYTEST)

# The protocol tests, against the real TF Serving in Docker.
IMAGE ?= tensorflow/serving:2.20.0
protocol-test: .venv/test.done
	rm -rf build/protocol && mkdir -p build/protocol
	$(BIN)/python -m tests.server.support build/protocol
	set -e; \
	id=$$(docker run --detach -p 127.0.0.1::8500 -p 127.0.0.1::8501 -v "$(CURDIR)/build/protocol:/models:ro" \
		-e MODEL_NAME=ende $(IMAGE) --monitoring_config_file=/models/monitoring.config); \
	trap 'docker rm --force $$id >/dev/null' EXIT; \
	export TEST_GRPC_ADDRESS=$$(docker port $$id 8500) TEST_REST_ADDRESS=$$(docker port $$id 8501); \
	curl --silent --fail --noproxy '*' --retry 60 --retry-delay 1 --retry-all-errors \
		http://$$TEST_REST_ADDRESS/v1/models/ende || { docker logs $$id; exit 1; }; \
	$(BIN)/pytest tests/server/test_protocol.py tests/server/test_rest.py

lint: .venv/check.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/check.done
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

install: .venv/install.done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/install.done: setup.cfg constraints.txt | $(BIN)/python
	@echo "Installing into .venv. TensorFlow is large, so this takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/check.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[check]'
	@touch $@ .venv/install.done

.venv/test.done: .venv/check.done
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[test]'
	@touch $@
