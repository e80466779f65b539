PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
DEMO ?= .cache/demo-model
PORT ?= 8000
COMPILE_BYTECODE ?= 0

# Python compiles only what is imported, which is a small part of what is installed, and keeps it.
unexport PYTHONDONTWRITEBYTECODE
UV_INSTALL := UV_COMPILE_BYTECODE=$(COMPILE_BYTECODE) $(BIN)/uv pip install --python $(BIN)/python \
	--constraint constraints.txt

LOOPBACK := VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1
TWO_AT_ONCE := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install demo-parser demo-hybrid serve download-vllm simulator
.PHONY: lint quick test test-npu bench estimates fit matrix matrix-plan soak

install: $(VENV)/installed

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(UV_INSTALL) --editable '.[dev]'
ifeq ($(wildcard /dev/davinci_manager),)
	$(UV_INSTALL) --editable '.[tcp]'
	@# Only disaggregated prefill needs these libraries, so going without them is no failure.
	@$(BIN)/python -c 'import mooncake.engine' 2>/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq \
			&& apt-get install -qq -y libibverbs1 libnuma1 libcurl4; } \
		|| echo "For disaggregated prefill, install libibverbs1, libnuma1 and libcurl4."
endif
	touch $(VENV)/can-train $(VENV)/can-serve $@

# From the tests' model, so that the benchmarks need no training of their own.
$(DEMO)/config.json: | install
	base=$$($(BIN)/python -m tests.demo_checkpoint deepseek-v3) \
		&& $(BIN)/vllm-ascend-mtp demo-model $(DEMO) --base "$$base"

demo-parser: install
	$(BIN)/python -m tests.demo_checkpoint page-parser

demo-hybrid: install
	$(BIN)/python -m tests.demo_checkpoint qwen3.5

# The full demo is served if it has been made or is asked for, and otherwise one that trains sooner.
QUICK_DEMO := .cache/quick-demo
FULL_DEMO_WANTED := $(wildcard $(DEMO)/config.json)$(filter-out file,$(origin DEMO))
SERVED := $(if $(FULL_DEMO_WANTED),$(DEMO),$(QUICK_DEMO))

# Two batch sizes, and no larger one for prompts, leave 12 graphs to capture.
serve: $(VENV)/can-train $(if $(FULL_DEMO_WANTED),$(DEMO)/config.json)
	@$(MAKE) --no-print-directory --jobs 3 download-vllm simulator $(SERVED)/config.json
	@$(MAKE) --no-print-directory --silent $(VENV)/can-serve
	@echo "Starting the server. It is ready when it says 'Application startup complete'."
	VLLM_ASCEND_MTP_SIMULATE=1 $(LOOPBACK) $(BIN)/vllm serve $(SERVED) --served-model-name demo \
		--host 127.0.0.1 --port $(PORT) --max-num-seqs 16 \
		--compilation-config '{"decode_cudagraph_capture_request_sizes":[1]}' \
		--additional-config '{"graph_prefill_tokens":0}' \
		--speculative-config '{"method":"mtp","num_speculative_tokens":3}'

$(VENV)/can-train: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing torch and transformers."
	@$(UV_INSTALL) torch transformers
	@touch $@

# This only fills uv's cache. A package that appeared in .venv meanwhile could be imported half-written.
download-vllm: $(VENV)/can-train
	@[ -e $(VENV)/can-serve ] || { echo "Downloading vLLM." \
		&& $(UV_INSTALL) --quiet --target $(VENV)/downloads --link-mode symlink -r pyproject.toml \
		&& rm -rf $(VENV)/downloads && echo "Downloaded vLLM."; }

# By its path, because the package around it needs vLLM.
simulator: $(VENV)/can-train
	@$(BIN)/python -c "import runpy; runpy.run_path('vllm_ascend_mtp/simulator/build.py')['load_extension']()"

$(QUICK_DEMO)/config.json: | $(VENV)/can-train
	@OMP_NUM_THREADS=1 $(BIN)/python -m vllm_ascend_mtp.cli demo-model $(@D) --quick

$(VENV)/can-serve: $(VENV)/can-train
	@echo "Installing vLLM and the plugin."
	$(UV_INSTALL) --editable .
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	$(BIN)/pytest -m 'not slow'

test: install
	$(BIN)/pytest $(TWO_AT_ONCE) --durations 40 $(PYTEST_FLAGS)

# On an Ascend host, in the environment that the README sets up, with `.[npu,dev]` installed.
test-npu:
	$(PYTHON) -m pytest --npu $(PYTEST_FLAGS)

ifeq ($(wildcard /dev/davinci_manager),)
RUN := VLLM_ASCEND_MTP_SIMULATE=1 $(LOOPBACK) $(BIN)/python
CELLS := $(TWO_AT_ONCE)
matrix matrix-plan soak: install

bench: install $(DEMO)/config.json
	OMP_NUM_THREADS=1 $(RUN) -m benchmarks $(DEMO) --shared-prompt $(BENCH_FLAGS)

bench: estimates

estimates: install
	OMP_NUM_THREADS=1 $(RUN) -m benchmarks.estimates $(ESTIMATE_FLAGS)
else
RUN := $(PYTHON)
DEVICE := --npu

bench:
	$(PYTHON) -m benchmarks $(or $(MODEL),$(error Name a checkpoint, as in MODEL=DIR)) $(BENCH_FLAGS)
endif

fit: install
	$(BIN)/python -m benchmarks.fit $(or $(TABLES),$(error Name the tables' folder, as in TABLES=DIR)) $(FIT_FLAGS)

matrix:
	$(RUN) -m pytest $(DEVICE) $(CELLS) --verbose --shard $(or $(SHARD),1/1) \
		tests/matrix/every_cell.py
	$(RUN) -m tests.matrix record

matrix-plan:
	VLLM_LOGGING_LEVEL=ERROR $(RUN) -m tests.matrix plan

soak:
	SOAK_REQUESTS=5000 $(RUN) -m pytest $(DEVICE) --capture no --timeout 0 tests/load/test_soak.py

-include conformance/conformance.mk
