# `make help` lists the targets. Each sets up whatever it needs, so any of them can come first.

SHELL := bash
.DELETE_ON_ERROR:
.PHONY: help build demo finetune test test-every-model test-newest-torch lint lint-cpp install-check budgets
.PHONY: conformance architectures bench performance api gpu-check gpu-wheels

PYTHON ?= python3
OUT ?= build/gpu-check/out

# A user's text stays text. `value` keeps make from expanding it, and a recipe reads it from the
# environment, as "$$NAME". ARGS is the exception: it is words for the shell.
$(foreach name,ARGS CUDA_HOME CUDA_PATH MODEL OUT PYTHON TEXT, \
  $(if $(value $(name)),$(eval override export $(name) := $$(value $(name)))))
quote = '$(subst ','\'',$(1))'

VENV_PYTHON := .venv/bin/python
VENV := .venv/installed
# Empty where there is none. The order is PyTorch's.
TOOLKIT := $(or $(CUDA_HOME),$(CUDA_PATH))
export NVCC := $(shell $(if $(TOOLKIT),command -v -- $(call quote,$(TOOLKIT)/bin/nvcc), \
                            command -v nvcc || command -v /usr/local/cuda/bin/nvcc))

export PATH := $(CURDIR)/.venv/bin:$(value PATH)
export MAX_JOBS ?= $(shell nproc)
# PyTorch writes this into a ninja file, where a dollar sign must be doubled.
export PYTORCH_NVCC := $(subst $$,$$$$,$(call quote,$(CURDIR)/tools/strict-nvcc) $(call quote,$(NVCC)))

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' Makefile

# The .pth file makes the package importable from any folder.
$(VENV): requirements.txt
	test -x $(VENV_PYTHON) || "$$PYTHON" -m venv .venv
	$(VENV_PYTHON) -m pip install --disable-pip-version-check -r $<
	pwd > "$$($(VENV_PYTHON) -c 'import site; print(site.getsitepackages()[0])')/torch_ext.pth"
	touch $@

# --force leaves it to ninja to tell what is stale: setuptools overlooks a change of flags.
build: $(VENV) ## Build the extension in place
	$(VENV_PYTHON) setup.py build_ext --inplace --force

demo: build ## Train a small language model through every family; TEXT=file chooses the text
	$(VENV_PYTHON) -m examples.language_model $(if $(TEXT),--text="$$TEXT") $(ARGS)

finetune: build ## Fine-tune MiniLM with and without `patch`; TEXT=file, MODEL=name, ARGS=--simulate
	$(VENV_PYTHON) -m examples.finetune $(if $(TEXT),--text="$$TEXT") \
	  $(if $(MODEL),--model="$$MODEL") $(ARGS)

# The suite builds the simulator when it needs it.
test: build ## Run the suite; ARGS go to pytest
	$(VENV_PYTHON) -m pytest -n 2 $(ARGS)

test-every-model: build ## Compare patched with stock on a tiny model of each transformers type
	HF_HUB_OFFLINE=1 $(VENV_PYTHON) -m pytest -n 2 --devices cpu tests/every_model $(ARGS)

# A copy of the working tree, with torch unpinned. Its .venv and its objects last between runs.
NEWEST := build/newest-torch

test-newest-torch: ## Run the CPU's suite on the newest torch, apart from the build
	mkdir -p $(NEWEST)
	find $(NEWEST) -mindepth 1 -maxdepth 1 ! -name .venv ! -name build -exec rm -rf {} +
	set -o pipefail; git ls-files -z --cached --others --exclude-standard \
	  | tar --create --null --ignore-failed-read --files-from - | tar --extract -C $(NEWEST)
	sed -i 's/^torch==.*/torch/' $(NEWEST)/requirements.txt
	PIP_UPGRADE=1 $(MAKE) -C $(NEWEST) test TORCH_EXT_CUDA=0

install-check: $(VENV) ## Install from the sdist, a wheel and a git URL, and train with each
	$(VENV_PYTHON) tools/install_check.py $(ARGS)

CXX_FILES = $(shell find csrc tests -regextype egrep -regex '.*\.(h|cpp|cu|cuh)')
TORCH_FREE = $(wildcard csrc/params/*.h) \
             $(filter-out tests/simulator/csrc/torch/%,$(wildcard tests/simulator/csrc/*/*.cpp))
NEEDS_CUDA_HEADERS = $(if $(NVCC),,tests/simulator/csrc/runtime/%)

lint: $(VENV) lint-cpp ## ruff, mypy, clang-format, and clang-tidy on the torch-free host code
	$(VENV_PYTHON) -m ruff check
	$(VENV_PYTHON) -m ruff format --check
	$(VENV_PYTHON) -m mypy

# It needs no .venv, so `make -j2 lint` runs it while pip installs.
lint-cpp:
	@echo clang-format; clang-format --dry-run --Werror $(CXX_FILES)
	@echo clang-tidy; printf '%s\n' $(filter-out $(NEEDS_CUDA_HEADERS),$(TORCH_FREE)) \
	  | xargs -P $(MAX_JOBS) -I {} clang-tidy --quiet {} -- -x c++ -std=c++20 -w -march=native \
	      -Icsrc -Itests/simulator/csrc \
	      $(if $(NVCC),-isystem "$$(dirname -- "$$(realpath -- "$$NVCC")")/../include")

budgets: build ## Hold each kernel to its registers, spills, bytes moved and instructions
	$(VENV_PYTHON) -m pytest tests/budgets --devices sim $(ARGS)

conformance: build ## Check the simulator against CUTLASS's and Triton's kernels
	$(VENV_PYTHON) -m pip install --disable-pip-version-check -q --no-deps \
	  -r tests/conformance/requirements.txt
	$(VENV_PYTHON) -m pytest tests/conformance --devices sim $(ARGS)

ARCHITECTURES ?= 75 80 89 90a 120
KERNELS := $(shell find csrc/cuda -name '*.cu')
CUBINS := $(foreach sm,$(ARCHITECTURES),$(KERNELS:csrc/cuda/%.cu=build/sm_$(sm)/%.cubin))

architectures: $(CUBINS) ## Compile the kernels for every supported GPU, apart from the build

define compile_for
build/sm_$(1)/%.cubin: csrc/cuda/%.cu
	@mkdir -p $$(@D)
	tools/strict-nvcc "$$$${NVCC:-nvcc}" -std=c++20 -O3 -Icsrc -arch=sm_$(1) -MMD -MP -cubin $$< -o $$@
endef
$(foreach sm,$(ARCHITECTURES),$(eval $(call compile_for,$(sm))))
-include $(CUBINS:.cubin=.d)

bench: build ## Time every op beside its peers; ARGS go to `python -m benchmarks`
	$(VENV_PYTHON) -m benchmarks $(ARGS)

performance: $(VENV) ## Write docs/performance.md from benchmarks/results
	$(VENV_PYTHON) -m benchmarks.report

api: build ## Write docs/api.md from the docstrings
	$(VENV_PYTHON) -m tools.api_page

gpu-check: ## Build and test on a GPU, with no network; STAGES=bench times; OUT=folder
	"$$PYTHON" -m tools.gpu_check --out="$$OUT" $(STAGES) $(ARGS)

GPU_PYTHON ?= 3.12
DOWNLOAD := "$$PYTHON" -m pip download --disable-pip-version-check -q --dest build/wheels \
  --only-binary :all: --python-version $(GPU_PYTHON) --constraint requirements.txt

# peft's other dependency is torch, which that machine has, with a numpy that suits it.
gpu-wheels: ## Download the tests' pinned packages, for gpu-check on a machine with no network
	rm -rf build/wheels
	$(DOWNLOAD) transformers expecttest en_dtypes psutil
	$(DOWNLOAD) --no-deps peft accelerate
	rm build/wheels/numpy-*
