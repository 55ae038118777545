PYTHON ?= python3
VENV ?= .venv
RUN = $(VENV)/bin/python
INSTALL = $(RUN) -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-sanitized lint wheel

demo: $(VENV)/examples.installed
	$(RUN) examples/segmentation.py train --out runs/demo.pt
	$(RUN) examples/segmentation.py predict runs/demo.pt runs/demo_synthetic/val.laz runs/demo_predicted.laz

test: $(VENV)/dev.installed
	$(RUN) -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# Python is not instrumented, so the sanitizer's runtime has to be loaded ahead of it.
test-sanitized: $(VENV)/dev.installed
	CXX=g++ CXXFLAGS='-g -fsanitize=address,undefined -fno-sanitize-recover=all' ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(RUN) -m pytest --numprocesses auto --maxprocesses 8 --capture sys \
		-k 'cpu and not (emulator or compiler or build_errors or killed or cache or share_one_trace)'

lint: $(VENV)/dev.installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

wheel: $(VENV)/dev.installed
	$(RUN) -m build --wheel

$(RUN):
	$(PYTHON) -m venv $(VENV)

$(VENV)/examples.installed: pyproject.toml constraints.txt | $(RUN)
	$(INSTALL) --editable '.[examples]'
	touch $@

# The tests need Triton's interpreter. A GPU build of torch has brought its own Triton, which must stay.
$(VENV)/dev.installed: pyproject.toml constraints.txt | $(RUN)
	$(INSTALL) --editable '.[dev]'
	$(RUN) -c 'import triton' 2>/dev/null || $(INSTALL) triton==3.7.1
	touch $@
