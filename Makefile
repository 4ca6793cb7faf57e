# Each target installs what it needs into .venv.
PYTHON ?= python3
# The release that the tests run on. Any that pyproject.toml admits will do: make test TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin
# With uv, because pip spends many minutes looking for a boto3 that suits both moto and s3fs.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: install demo test test-quick test-oldest test-deepspeed lint bench

install: .venv/has-package

demo: .venv/has-package
	$(BIN)/python examples/resume_demo.py

test: .venv/has-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests that are left out import trainers, which alone takes a good part of a minute.
test-quick: .venv/has-test
	HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not download' \
		--ignore tests/frameworks --ignore tests/huggingface --ignore tests/training \
		--ignore tests/test_docstrings.py --ignore tests/test_public_interface.py

# The trainers' tests on the oldest transformers and TRL that pyproject.toml admits, which get a folder of their own.
# The older huggingface_hub there lacks the pytest plugin that the newer one declares.
test-oldest: .venv/has-test
	$(INSTALL) --target .venv/oldest 'transformers==5.15.*'
	$(INSTALL) --target .venv/oldest --no-deps 'trl==1.10.*'
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -p no:huggingface_hub tests/huggingface

# Without DeepSpeed these tests skip. It is kept out of .venv's own packages, since accelerate imports it if it can.
test-deepspeed: .venv/has-test
	$(INSTALL) --target .venv/deepspeed --no-deps 'deepspeed==0.20.*' einops hjson msgpack ninja py-cpuinfo
	PYTHONPATH=$(CURDIR)/.venv/deepspeed $(BIN)/pytest tests/huggingface/test_sharding.py -k zero

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

.venv/has-package: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' uv
	$(INSTALL) --editable .
	touch $@

.venv/has-%: .venv/has-package
	$(INSTALL) --editable '.[$*]'
	touch $@
