PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Few of the installed modules are ever imported, so each is compiled at its first use, and kept.
PIP_OPTIONS := --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
INSTALL := $(BIN)/pip install $(PIP_OPTIONS)
unexport PYTHONDONTWRITEBYTECODE
DOCS_VENV ?= .venv-docs
EXPORT_VENV ?= .venv-export
CONFORM := $(BIN)/fd-backends conform --model HuggingFaceTB/SmolLM2-135M-Instruct
WITH_JAX := PYTHONPATH=$(VENV)/jax-backend
# Unoptimized programs compile seven times as quickly, and the suite needs thousands.
QUICK_XLA := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false
NATIVE := $(shell find fd_backends_cpu/native -type f)

TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: run test test-ci test-full lint docs wheel-check bench chart reports table offline-kit

run: $(VENV)/.installed
	$(BIN)/fd-backends generate "Describe the city of Paris, France as JSON." --backend cpu \
		--json-schema examples/city.schema.json --temperature 0 --prompt-logprobs

# Each worker has one core. Without huge pages, the emulators lose much time to page faults.
PYTEST := OMP_NUM_THREADS=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# The three levels, which docs/contributing.md describes.
test: $(VENV)/.dev
	$(PYTEST) -m "not ci and not full"

test-ci: $(VENV)/.dev
	$(PYTEST) -m "ci and not full"

TEST_PARTS := $(addprefix test-full-,suites paddle gpu faults models ray)
SCRIPT_PARTS := $(addprefix test-full-,sanitizers floors triton-floor offline-kit vllm)
.PHONY: $(TEST_PARTS) $(SCRIPT_PARTS)
test-full: $(TEST_PARTS) $(SCRIPT_PARTS)

$(TEST_PARTS): test-full-%: $(VENV)/.dev
	$(PYTEST) -m "full(part='$*')"

$(SCRIPT_PARTS): test-full-%: $(VENV)/.dev
	VENV=$(VENV) .ci/check-$*

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) fd_backends_metax/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the pages and the API reference into site/. A broken link or anchor fails the build.
docs: $(DOCS_VENV)/.installed
	$(DOCS_VENV)/bin/mkdocs build --strict

wheel-check:
	PYTHON=$(PYTHON) .ci/check-wheel

BENCH_MODELS := SmolLM2-1.7B SmolLM2-135M granite-3.1-1b-a400m Qwen3.5-2B DeepSeek-V2-Lite

# The first run also compiles llama.cpp for this machine, converts the models, and tries settings.
bench: export OPTIMUM_CLI := $(EXPORT_VENV)/bin/optimum-cli
bench: $(VENV)/.installed $(EXPORT_VENV)/.exporter $(VENV)/.jax
	$(INSTALL) --editable '.[bench]'
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	for model in $(BENCH_MODELS); do \
		$(BIN)/python -m benchmarks.peers $$model --output reports/speed/$$model.json || exit; \
	done
	$(BIN)/python -m benchmarks.accuracy --output reports/speed/accuracy.json
	$(BIN)/python -m benchmarks.speculation --output reports/speed/speculation.json
	$(MAKE) chart
	$(BIN)/python -m benchmarks.cache_accuracy --q8-0
	$(BIN)/python -m benchmarks.conversion
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.updates
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.server
	$(WITH_JAX) $(BIN)/python -m benchmarks.static_shapes

# Redraws the README's chart, and rewrites the figures that come from reports/speed/.
chart: $(VENV)/.installed
	$(BIN)/python -m benchmarks.chart

# Checks again each backend that needs no chip. A report from a real chip is never overwritten.
reports: $(VENV)/.dev $(VENV)/.jax
	for backend in cpu torch-cpu numpy; do \
		$(CONFORM) --backend $$backend --report reports/$$backend.json || exit; \
	done
	for backend in gpu-paddle metax xpu; do \
		grep -qs '"emulated": false' reports/$$backend.json || \
		$(CONFORM) --backend $$backend --emulate --report reports/$$backend.json || exit; \
	done
	$(WITH_JAX) XLA_FLAGS='$(QUICK_XLA)' \
		$(CONFORM) --backend jax --report reports/jax.json
	$(MAKE) table

# Rewrites the README's support table from the reports. It installs nothing, so it works offline.
table:
	PATH="$(BIN):$$PATH" fd-backends report --markdown reports/*.json > README.md.table
	sed -i.bak -e '/^<!-- support table/,/^<!-- end/{/^|/d;}' \
		-e '/^<!-- support table/r README.md.table' README.md && rm README.md.bak README.md.table

# Collects what a machine with no network needs: see docs/installing.md. The settings reach the
# tool through the environment, so that the shell never reads a path as code.
KIT_SETTINGS := TARGET_PYTHON BACKEND INSTALLED WHEELS EXTRAS TARGET_MACHINE TARGET_GLIBC KIT
$(foreach name,$(KIT_SETTINGS),$(eval offline-kit: export FD_KIT_$(name) := $$(value $(name))))
unexport $(KIT_SETTINGS)
offline-kit: $(VENV)/.installed
	$(INSTALL) build uv
	@$(BIN)/python -m tools.offline_kit \
		--python="$${FD_KIT_TARGET_PYTHON:?give the Python there, as in TARGET_PYTHON=3.12}" \
		--backend="$${FD_KIT_BACKEND:?give the backend to check, as in BACKEND=gpu}" \
		$${FD_KIT_INSTALLED:+--installed="$$FD_KIT_INSTALLED"} \
		$${FD_KIT_WHEELS:+--wheels="$$FD_KIT_WHEELS"} \
		$${FD_KIT_EXTRAS:+--extras="$$FD_KIT_EXTRAS"} \
		$${FD_KIT_TARGET_MACHINE:+--machine="$$FD_KIT_TARGET_MACHINE"} \
		$${FD_KIT_TARGET_GLIBC:+--glibc="$$FD_KIT_TARGET_GLIBC"} \
		$${FD_KIT_KIT:+--output="$$FD_KIT_KIT"}

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip

# On Linux, PyPI's torch brings gigabytes of NVIDIA's libraries, which only an NVIDIA card can use.
$(VENV)/.torch: constraints.txt | $(BIN)/pip
	[ "$$(uname)" != Linux ] || nvidia-smi -L > /dev/null 2>&1 || \
		$(INSTALL) --no-deps --retries 1 --timeout 15 --index-url $(TORCH_CPU_INDEX) torch || \
		echo "torch's CPU build cannot be fetched, so PyPI's much larger one is taken." >&2
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) $(VENV)/.torch
	$(INSTALL) --editable .
	touch $@

# The API reference reads the source without importing it, so this environment needs neither torch
# nor the project. ruff formats its signatures.
$(DOCS_VENV)/.installed: constraints.txt
	$(PYTHON) -m venv $(DOCS_VENV)
	$(DOCS_VENV)/bin/pip install $(PIP_OPTIONS) mkdocs mkdocs-material mkdocstrings-python ruff
	touch $@

# OpenVINO's exporter needs an older transformers. No text model uses torchvision, which fails to
# import beside torch's CPU build.
$(EXPORT_VENV)/.exporter:
	$(MAKE) VENV=$(EXPORT_VENV) $(EXPORT_VENV)/.torch
	$(EXPORT_VENV)/bin/pip install --quiet --no-compile optimum-intel==2.4.0 nncf==3.4.0 \
		openvino==2026.4.1 "$$(grep ^torch== constraints.txt)"
	$(EXPORT_VENV)/bin/pip uninstall --quiet --yes openvino-telemetry torchvision
	touch $@

# The example stays off the path, so that the tests see only the project's own backends.
$(VENV)/.jax: $(wildcard examples/jax_backend/*/*.py) $(VENV)/.installed
	$(INSTALL) jax
	$(INSTALL) --no-deps --upgrade --target $(VENV)/jax-backend examples/jax_backend/
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) $(VENV)/.torch
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.installed
