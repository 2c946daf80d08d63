# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
# A command to put in front of whatever starts Ray, such as one that cuts off the network.
ISOLATE ?=
ARGS ?=
# Releases from conda-forge, for `make pythons`. It needs micromamba.
PYTHONS ?= 3.10 3.12 3.13.0 3.13 3.14
# `real` or `simulated`. After changing it, delete .venv-gpu and .venv-gpu-oldest.
ifndef GPU
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo real || echo simulated)
endif

BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(wildcard leakwatch/probes/native/* leakwatch/analysis/heap/*.c leakwatch/attach/remote/*.[ch])
OTHERS := $(PYTHONS:%=.venv-python-%)
# Hundreds of programs start, and none should compile what an earlier one has, or our own code.
unexport PYTHONDONTWRITEBYTECODE
compile = $1/bin/python -m compileall -q leakwatch benchmarks examples
GPU_VENVS := .venv-gpu .venv-gpu-oldest
FLOOR_VENVS := .venv-floor-torch .venv-floor-rllib .venv-floor-keras
# The given packages, each pinned to the oldest release that pyproject.toml allows.
oldest = $(foreach name,$1,'$(or $(shell sed -nE 's/.*"($(name)(\[.*\])?)>=([0-9.]+)".*/\1==\3/p' pyproject.toml),$(error pyproject.toml has no floor for $(name)))')
tests_of = $(1:%=tests/frameworks/test_%.py)
# What goes in front of a command, for it to find the device of the given environment.
on_device = $(if $(filter simulated,$(GPU)),LD_LIBRARY_PATH=$(CURDIR)/$1/simulated-cuda$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH})
export LEAKWATCH_STRICT_BUILD ?= $(if $(filter Linux,$(shell uname)),1,0)

.PHONY: demo setup lint test test-quick test-slow test-gpu test-real-kernel bench pythons setup-gpu
.PHONY: check-real-gpu floors floors-torch floors-rllib floors-keras

demo: .venv/demo-ready
	$(BIN)/python examples/demo.py
	@echo "To see it in TensorBoard: $(BIN)/tensorboard --logdir leakwatch_logs"

# There are more workers than cores, since many tests wait for a verdict. The tests that import
# frameworks into pytest's own process are a group, so that only one worker does.
test: setup
	$(call compile,.venv)
	$(ISOLATE) $(BIN)/python -m pytest -n 8 --dist loadgroup -m 'not slow' $(ARGS)

# A part of `make test` for use while editing: the analysis, and real leaks in programs with no framework.
QUICK := account attribution blame causes console forecast heap_analysis holders job layout leaks \
	library_names limits liveness merge page_contents post_mortem recordings states timeline verdicts \
	watch workers
test-quick: setup
	$(call compile,.venv)
	$(BIN)/python -m pytest -n 7 --dist worksteal -m 'not slow' $(QUICK:%=tests/core/test_%.py) $(ARGS)

test-slow: setup
	$(call compile,.venv)
	$(ISOLATE) $(BIN)/python -m pytest -n 3 --dist loadgroup -m slow $(ARGS)

test-gpu: setup-gpu
	$(call compile,.venv-gpu)
	$(call on_device,.venv-gpu) $(ISOLATE) .venv-gpu/bin/python -m pytest tests/gpu -n 4 --dist worksteal $(ARGS)
	$(call on_device,.venv-gpu-oldest) $(ISOLATE) .venv-gpu-oldest/bin/python -m pytest tests/gpu -m oldest -n 4 $(ARGS)

# The only target that sets nothing up: it uses the torch that PYTHON has, and ends within ten minutes.
check-real-gpu:
	$(ISOLATE) $(PYTHON) -m benchmarks.real_gpu $(ARGS)

# It needs QEMU. The first step fetches Debian's kernel, once.
test-real-kernel: setup
	$(call compile,.venv)
	$(BIN)/python -m tests.real_kernel.machine
	$(ISOLATE) $(BIN)/python -m pytest tests/real_kernel $(ARGS)

pythons: $(OTHERS:%=%/ready)
	set -e; for each in $(OTHERS); do $(call compile,$$each); \
		$$each/bin/python -m pytest -n 7 --dist worksteal tests/core -m 'not slow' $(ARGS); done

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# ARGS=--list names the suites, and ARGS=quick checks every scenario. Only installing needs the network.
bench: setup
	$(call compile,.venv)
	$(BIN)/python -m benchmarks --install $(ARGS)
	$(ISOLATE) $(BIN)/python -m benchmarks $(ARGS)

# The adapters and the dependencies, each on the oldest release that pyproject.toml allows.
floors: floors-torch floors-rllib floors-keras

floors-%: FLOOR_TEST = $(ISOLATE) $(<D)/bin/python -m pytest $(ARGS)

floors-torch: .venv-floor-torch/ready
	$(FLOOR_TEST) $(call tests_of,sb3 lightning transformers stopping_ranks gym page)
	$(FLOOR_TEST) tests/core/test_command_line.py tests/core/test_watch.py tests/core/test_live_view.py \
		-k 'bad_input or test_help or python_child or survives or test_live_view'
	$(FLOOR_TEST) $(call tests_of,scenarios steps) \
		-k 'sb3_workers or lightning_fit or transformers_train or stable-baselines3'
	LIGHTNING_PACKAGE=pytorch_lightning $(FLOOR_TEST) $(call tests_of,lightning)

floors-rllib: .venv-floor-rllib/ready
	$(FLOOR_TEST) $(call tests_of,rllib)

# An unknown id is also looked up in gym, which prints a notice of its own.
floors-keras: .venv-floor-keras/ready
	$(FLOOR_TEST) $(call tests_of,keras gym checks) -k 'not unknown_env'
	$(FLOOR_TEST) $(call tests_of,scenarios steps libraries) \
		-k 'keras_fit or vector or (keras and (uses or classes)) or (gymnasium and classes)'

setup: .venv/ready

# torch goes in first and alone, so that no other package chooses its version.
.venv/demo-ready: $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e '.[sb3]'
	touch $@

.venv/ready: .venv/demo-ready requirements-dev.txt requirements-core.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

# An S3 server from conda-forge. The tests of buckets are skipped without it. It needs micromamba.
.venv-minio/ready:
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge minio-server
	touch $@

$(OTHERS:%=%/packages-ready): .venv-python-%/packages-ready: requirements-core.txt
	test -d $(@D) || micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge python=$* pip
	$(@D)/bin/python -m pip install -q -r requirements-core.txt
	touch $@

$(OTHERS:%=%/ready): %/ready: %/packages-ready $(SOURCES)
	$*/bin/python -m pip install -q -e .
	touch $@

# There are three, since Stable-Baselines3 and RLlib each pin a gymnasium of their own. The other
# pins are libraries whose later releases break the old frameworks, and gym and tf_keras, which
# leakwatch supports without an extra.
.venv-floor-torch/%: PACKAGES = torch==2.13.0 'numpy<2' 'setuptools<80' 'accelerate<0.31' \
	lightning-cloud==0.5.34 \
	$(call oldest,stable-baselines3 lightning transformers click jinja2 objgraph psutil pympler rich tensorboard textual) \
	$(subst lightning,pytorch-lightning,$(call oldest,lightning))
.venv-floor-rllib/%: PACKAGES = torch==2.13.0 'numpy<2' 'setuptools<80' 'pyarrow<19' $(call oldest,ray)
.venv-floor-keras/%: PACKAGES = tensorflow-cpu==2.16.1 tf_keras==2.16.0 gym==0.26.2 \
	pettingzoo==1.24.3 $(call oldest,keras gymnasium)

# gym 0.21 has a malformed requirement, which only these older tools accept.
.venv-floor-torch/%: FIRST = $(@D)/bin/pip install -q 'pip<24.1' setuptools==65.5.0 wheel==0.38.4 && \
	$(@D)/bin/pip install -q --no-deps --no-build-isolation gym==0.21.0

$(FLOOR_VENVS:%=%/packages-ready): pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(FIRST)
	$(@D)/bin/pip install -q --no-compile $(PACKAGES) hypothesis pytest
	touch $@

$(FLOOR_VENVS:%=%/ready): %/ready: %/packages-ready $(SOURCES)
	$*/bin/pip install -q --no-compile -e .
	touch $@

# PyTorch's CUDA builds. The two are set up side by side, but for the last step, which compiles
# the package in this folder.
setup-gpu:
	@$(MAKE) --no-print-directory -j 2 $(GPU_VENVS:%=%/device-ready)
	@$(MAKE) --no-print-directory -j 1 $(GPU_VENVS:%=%/ready)

.venv-gpu/%: TORCH = $(shell grep '^torch==' requirements-gpu.txt)
.venv-gpu/%: PACKAGES = -r requirements-gpu.txt
.venv-gpu/%: CUDA_HEADERS = 'nvidia-cuda-runtime==13.2.*' 'nvidia-cuda-crt==13.2.*'
.venv-gpu-oldest/%: TORCH = torch==2.1.2
.venv-gpu-oldest/%: PACKAGES = 'numpy<2' hypothesis pytest pytest-xdist
.venv-gpu-oldest/%: CUDA_HEADERS = 'nvidia-cuda-runtime-cu12==12.1.*' 'nvidia-cuda-nvcc-cu12==12.1.*'

# For the simulated device, NVIDIA's libraries and Triton are struck from torch's requirements, or
# pip would fetch their gigabytes. The headers stay off the import path, since real libraries come
# with them. Compiling all the bytecode takes long, so `warm_up` compiles only what is used.
# TensorBoard is the package's one large dependency.
$(GPU_VENVS:%=%/packages-ready): requirements-gpu.txt
	$(PYTHON) -m venv $(@D)
ifeq ($(GPU),simulated)
	$(@D)/bin/pip install -q --no-compile --no-deps $(TORCH)
	sed -i -E '/^Requires-Dist: (nvidia-|cuda-|triton)/d' $(@D)/lib/*/site-packages/torch-*.dist-info/METADATA
	$(@D)/bin/pip install -q --no-compile --no-deps --upgrade --target $(@D)/cuda-headers $(CUDA_HEADERS)
endif
	$(@D)/bin/pip install -q --no-compile $(TORCH) $(PACKAGES) tensorboard
	touch $@

$(GPU_VENVS:%=%/device-ready): %/device-ready: %/packages-ready $(wildcard $(addprefix tests/gpu/simulated/*.,c h py pth))
ifeq ($(GPU),simulated)
	$*/bin/python -m tests.gpu.simulated.build $*/cuda-headers
	cp tests/gpu/simulated/pause_at_exit.pth $*/lib/python3.*/site-packages
endif
	$(call on_device,$*) $*/bin/python -m tests.gpu.simulated.warm_up
	touch $@

$(GPU_VENVS:%=%/ready): %/ready: %/device-ready $(SOURCES)
	$*/bin/pip install -q -e .
	touch $@

include benchmarks/environments.mk
