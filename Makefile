# Each target sets up .venv first. To use an environment that is ready: make test PYTHON=python3
ifeq ($(origin PYTHON), command line)
needs =
else
PYTHON = .venv/bin/python
needs = .venv/$(1).installed
endif

.PHONY: demo test lint benchmark gpu floors integrations

demo: $(call needs,examples)
	$(PYTHON) examples/quickstart.py $(ARGS)

test: $(call needs,test)
	$(PYTHON) -m pytest -q -n 2 $(ARGS)

lint: $(call needs,test)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

benchmark: $(call needs,benchmark)
	$(PYTHON) -m benchmarks.peers
	$(PYTHON) -m benchmarks.analyses
	$(PYTHON) -m benchmarks.yolo
	$(PYTHON) -m benchmarks.interfaces
	$(PYTHON) -m benchmarks.memory
	$(PYTHON) -m benchmarks.launches

# The tests and benchmarks use CUDA and NCCL wherever they find them.
gpu: $(call needs,benchmark) test benchmark
	$(PYTHON) -m benchmarks.phases 100-detections
	$(PYTHON) -m benchmarks.phases masks

# The tests on the oldest releases that we support, in an environment of their own.
floors:
	test -d .venv-floors || python3 -m venv .venv-floors
	PIP_CONSTRAINT=.ci/floors.txt .venv-floors/bin/python -m pip install -e ".[test]"
	.venv-floors/bin/python -m pytest -q -n 2 $(ARGS)

# The recipes, with the real packages. It needs DETMAP_DATA, and downloads facebook/detr-resnet-50.
integrations:
	test -d .venv-integrations || python3 -m venv .venv-integrations
	.venv-integrations/bin/python -m pip install -e ".[integrations]"
	.venv-integrations/bin/python -m pytest -q integrations $(ARGS)

.venv/%.installed: pyproject.toml
	test -d .venv || python3 -m venv .venv
	.venv/bin/python -m pip install -e ".[$*]"
	touch $@
