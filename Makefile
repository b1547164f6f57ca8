PYTHON ?= python3
BIN := .venv/bin
# The tests start many Pythons and free many tensors. So they cache their bytecode, and glibc keeps
# freed memory, in huge pages, rather than ask the kernel for it again.
MALLOC := glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
PYTEST := PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=$(MALLOC) $(BIN)/python -m pytest -n 2

.PHONY: demo test seeds lint docs

demo: .venv/requirements.done
	$(BIN)/torchrun --standalone train.py
	$(BIN)/python decode.py runs/demo runs/demo/valid.jsonl

test: .venv/requirements-dev.done
	$(PYTEST) --dist worksteal

seeds: .venv/requirements-dev.done
	for seed in 1 2 3 4 5; do PLAINASR_TEST_SEED=$$seed $(PYTEST) -m learning || exit; done

docs: .venv/requirements.done
	$(BIN)/python docs/reference.py > docs/flags.md
	$(BIN)/python train.py --epochs 2 --valid-every 20 --log-every 2
	$(BIN)/python docs/draw.py runs/demo

lint: .venv/requirements-dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy *.py $(wildcard extras) tools

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: plainasr needs Python 3.11 or later. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/%.done: %.txt requirements.txt | $(BIN)/pip
	$(BIN)/pip install -r $<
	touch $@
