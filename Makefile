# Needs only Python 3.11 or later, and make. Everything is installed into .venv, at the tested versions.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint install protocol-test

demo: install
	$(BIN)/keras-transformer demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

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

lint: .venv/test.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/install.done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/install.done: setup.cfg constraints.txt | $(BIN)/python
	@echo "Installing into .venv. TensorFlow is large, so this takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/test.done: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable '.[test]'
	@touch $@ .venv/install.done
