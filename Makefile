# Needs only Python 3.11 or later, and make. Everything is installed into .venv, at the tested versions.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test lint install

demo: install
	$(BIN)/keras-transformer demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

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
