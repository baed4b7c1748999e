# TensorFlow has no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)

.PHONY: quickstart test lint benchmarks

quickstart: .venv-quickstart/installed
	.venv-quickstart/bin/python -m examples.quickstart

test: .venv-test/installed
	.venv-test/bin/python -m pytest -q -n 2 --dist loadfile

lint: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy

benchmarks: .venv-benchmarks/installed
	.venv-benchmarks/bin/python -m benchmarks.speed

extras_test = [test,lint]
extras_benchmarks = [benchmarks]

.venv-%/installed: setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --editable ".$(extras_$*)"
	touch $@
