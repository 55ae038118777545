PYTHON ?= python3
VENV ?= .venv
PORTS ?= .ports
RUN = $(VENV)/bin/python
PIP = -m pip install --quiet --disable-pip-version-check
INSTALL = $(RUN) $(PIP) --constraint constraints.txt
SITE_PACKAGES = -c 'import site; print(site.getsitepackages()[0])'
SUITE = -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
ENGINE_TESTS = $(foreach name,conv layers fused maps errors,tests/engine/test_$(name).py)
QUICK_TESTS = $(foreach name,autograd compile edits errors layers points stored tensor,tests/engine/test_$(name).py) \
	tests/compat/test_compat.py tests/inference/test_steps.py
QUICK_CASES = not (triton or reference or inductor or process or opcheck or nine_cubed)

.PHONY: demo demo-runtime test test-runtime test-gpu test-sanitized test-cuda test-ports test-gpu-ports test-ascend test-systems test-oldest test-newest report lint wheel

demo: $(VENV)/examples.installed
	$(RUN) -m spconv_gs segmentation train --out runs/demo.pt --overwrite
	$(RUN) -m spconv_gs segmentation predict runs/demo.pt runs/demo_synthetic/val.laz runs/demo_predicted.laz --overwrite

# SCAN is a KITTI .bin, and MODEL a file that export_unet.py wrote. By default both are made up.
MODEL ?= runs/label_scan/unet.sg
SCAN ?= runs/label_scan/street.bin
demo-runtime: $(MODEL)
	cmake -S csrc/runtime -B build/runtime/native -DCMAKE_INSTALL_PREFIX=$(abspath build/runtime/native-installed)
	cmake --build build/runtime/native --parallel 2 --target install
	cmake -S examples/label_scan -B build/runtime/native-example -DCMAKE_PREFIX_PATH=$(abspath build/runtime/native-installed)
	cmake --build build/runtime/native-example
	mkdir -p runs/label_scan
	build/runtime/native-example/label_scan $(MODEL) $(SCAN) runs/label_scan/scan.label

runs/label_scan/unet.sg: examples/label_scan/export_unet.py | $(VENV)/examples.installed
	$(RUN) $< $@

test: $(VENV)/dev.installed
	$(RUN) $(SUITE)

# In the environment that runs make, where it installs nothing.
test-gpu:
	$(PYTHON) tests/support/gpu_check.py $(ARGS)

# Python is not instrumented, so the sanitizer's runtime has to be loaded ahead of it.
test-sanitized: $(VENV)/dev.installed
	CXX=g++ CXXFLAGS='-g1 -fsanitize=address,undefined -fno-sanitize-recover=all' ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(RUN) -m pytest --numprocesses auto --maxprocesses 8 --capture sys \
		-k 'cpu and not (emulator or compiler or build_errors or killed or cache or share_one_trace)'

test-cuda: $(VENV)/dev.installed $(PORTS)/cuda.installed
	PYTHONPATH=$(abspath $(PORTS))/cuda $(RUN) -m pytest tests/cuda/test_builds.py

test-runtime: $(VENV)/dev.installed $(PORTS)/cuda.installed
	$(MAKE) --no-print-directory --assume-old $(VENV)/examples.installed demo-runtime
	PYTHONPATH=$(abspath $(PORTS))/cuda $(RUN) -m pytest $(addprefix tests/runtime/test_,on_a_cpu.py on_a_gpu.py runtime_builds.py)

test-ports:
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory test-gpu-ports test-ascend

test-gpu-ports: $(VENV)/dev.installed $(PORTS)/tools.installed
	CUDA_VISIBLE_DEVICES= $(RUN) -m pytest tests/ports/test_gpus.py tests/ports/test_baseline_builds.py

# Kernels for the CPU would pass for an NPU's in Triton's usual cache. The last file plans what the others launched.
test-ascend: $(VENV)/dev.installed $(PORTS)/tools.installed $(PORTS)/ascend.installed
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(PORTS)/ascend:tests/ports OMP_NUM_THREADS=1 \
	TRITON_CACHE_DIR=$(abspath $(PORTS))/cache SPCONV_GS_CACHE=$(abspath $(PORTS))/cache \
	$(RUN) -m pytest -p emulated_cann -k 'ascend or triton or test_fused' \
		tests/ports/test_ascend.py $(ENGINE_TESTS) tests/ports/test_ascend_memory.py

test-systems: $(VENV)/dev.installed $(PORTS)/systems.installed
	PYTHONPATH=$(PORTS)/systems $(RUN) -m pytest tests/ports/test_systems.py
	$(RUN) -m mypy --platform win32 --cache-dir $(PORTS)/mypy

# This torch imports Triton before the suite can ask for the interpreter.
test-oldest: $(PORTS)/oldest.installed
	CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 OMP_NUM_THREADS=1 SPCONV_GS_TEST_TRITON=$(abspath $(PORTS))/oldest/triton \
	$(PORTS)/oldest/bin/python -m pytest tests/ports/test_oldest.py $(QUICK_TESTS) -k '$(QUICK_CASES)'

# With no constraints, so that it finds what a new release of any package breaks.
test-newest:
	$(PYTHON) -m venv --clear $(PORTS)/newest
	$(PORTS)/newest/bin/python $(PIP) --editable '.[dev,triton]'
	$(PORTS)/newest/bin/python $(SUITE)

# It sees the torch and Triton of the environment that runs make, and installs nothing there.
report:
	$(PYTHON) -c 'import torch'
	$(PYTHON) -m venv --clear $(PORTS)/report
	$(PYTHON) -c 'import sys; print(*(path for path in sys.path if path.endswith("-packages")), sep="\n")' \
		> "$$($(PORTS)/report/bin/python $(SITE_PACKAGES))/vendor.pth"
	$(PORTS)/report/bin/python $(PIP) --editable '.[examples]' build hatchling hypothesis pytest
	$(PORTS)/report/bin/python tests/support/hardware_report.py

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

$(PORTS)/tools.installed:
	.ci/install clang-19:clang-19 mlir-opt-19:mlir-19-tools hipcc:hipcc
	mkdir -p $(PORTS) && touch $@

$(PORTS)/systems.installed: | $(RUN)
	.ci/install x86_64-w64-mingw32-g++-posix:g++-mingw-w64-x86-64-posix wine:wine wine64
	$(INSTALL) --upgrade --no-deps --target $(PORTS)/systems ziglang
	touch $@

# Only CUTLASS's headers are needed. A machine without an nvcc gets the one in NVIDIA's wheels.
$(PORTS)/cuda.installed: constraints.txt | $(RUN)
	rm -rf $(PORTS)/cuda
	$(INSTALL) --no-deps --target $(PORTS)/cuda nvidia-cutlass
	command -v nvcc >/dev/null || $(INSTALL) --target $(PORTS)/cuda 'cuda-toolkit[nvcc,cccl,crt,cudart,nvvm]==13.0.2'
	touch $@

# Triton-Ascend takes the name `triton`, so it lies apart, and comes first on the path of its tests alone.
$(PORTS)/ascend.installed: constraints.txt | $(RUN)
	rm -rf $(PORTS)/ascend
	$(INSTALL) --no-deps --target $(PORTS)/ascend triton-ascend ascendnpu-ir pybind11
	touch $@

# conda-forge has the oldest torch without its gigabytes of CUDA. All other packages come from the usual environment.
$(PORTS)/oldest.installed: $(VENV)/dev.installed
	rm -rf $(PORTS)/oldest
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(PORTS))/oldest --channel conda-forge \
			python=$$($(RUN) -c 'import sysconfig; print(sysconfig.get_python_version())') 'pytorch=2.4=cpu_generic*'; \
	else \
		$(RUN) -m venv $(PORTS)/oldest && $(PORTS)/oldest/bin/python $(PIP) torch==2.4.1 && \
		$(PORTS)/oldest/bin/python -m pip uninstall --quiet --yes triton; \
	fi
	$(RUN) $(SITE_PACKAGES) > "$$($(PORTS)/oldest/bin/python $(SITE_PACKAGES))/usual.pth"
	$(RUN) $(PIP) --no-deps --target $(PORTS)/oldest/triton triton==3.0.0
	touch $@
