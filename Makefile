PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start many Pythons and free many tensors. So they cache their bytecode, and glibc keeps
# freed memory, in huge pages, rather than ask the kernel for it again.
MALLOC := glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
PYTEST := PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=$(MALLOC) $(BIN)/python -m pytest -n 2

.PHONY: demo test seeds lint docs fresh constraints

demo: $(VENV)/requirements.done
	$(BIN)/torchrun --standalone train.py
	$(BIN)/python decode.py runs/demo runs/demo/valid.jsonl

test: $(VENV)/requirements-dev.done
	$(PYTEST) --dist worksteal

seeds: $(VENV)/requirements-dev.done
	for seed in 1 2 3 4 5; do PLAINASR_TEST_SEED=$$seed $(PYTEST) -m learning || exit; done

docs: $(VENV)/requirements.done
	$(BIN)/python docs/reference.py > docs/flags.md
	$(BIN)/python train.py --epochs 2 --valid-every 20 --log-every 2
	$(BIN)/python docs/draw.py runs/demo

lint: $(VENV)/requirements-dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py $(wildcard harness commands extras examples) tools

# What `pip install -r requirements.txt` gives a new user today. It replaces the environment.
fresh:
	rm -rf $(VENV)
	$(MAKE) $(BIN)/pip
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/python tests/fresh_install.py

# The newest versions within the bounds, for every system. The loop fails if one lacks a wheel.
RESOLVE := $(BIN)/uv pip compile --quiet --no-header --no-annotate
UPGRADE ?= --upgrade
constraints: $(VENV)/requirements-dev.done
	$(RESOLVE) requirements-dev.txt --universal --python-version 3.11 $(UPGRADE) -o constraints.txt
	for system in x86_64-manylinux_2_28 macos windows; do for python in 3.11 3.12 3.13 3.14; do \
	MACOSX_DEPLOYMENT_TARGET=14.0 $(RESOLVE) requirements.txt -c constraints.txt \
	--python-platform $$system --python-version $$python \
	--only-binary :all: --no-binary srt > /dev/null || exit; done; done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: plainasr needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.done: %.txt requirements.txt constraints.txt | $(BIN)/pip
	$(BIN)/pip install -r $< -c constraints.txt
	touch $@
