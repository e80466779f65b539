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

.PHONY: install demo-parser demo-hybrid serve
.PHONY: lint quick test test-npu bench estimates forking-estimates fit matrix matrix-plan soak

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
	touch $(VENV)/can-serve $@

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
serve: $(VENV)/can-serve $(if $(FULL_DEMO_WANTED),$(DEMO)/config.json)
	@$(MAKE) --no-print-directory --jobs 2 $(VENV)/warm $(SERVED)/config.json
	@echo "Starting the server. It is ready when it says 'Application startup complete'."
	VLLM_ASCEND_MTP_SIMULATE=1 $(LOOPBACK) $(BIN)/vllm serve $(SERVED) --served-model-name demo \
		--host 127.0.0.1 --port $(PORT) --max-num-seqs 16 \
		--compilation-config '{"decode_cudagraph_capture_request_sizes":[1]}' \
		--additional-config '{"graph_prefill_tokens":0}' \
		--speculative-config '{"method":"mtp","num_speculative_tokens":3}'

$(VENV)/can-serve: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing vLLM and the plugin."
	$(UV_INSTALL) --editable .
	touch $@

# A first start compiles the simulator and inspects each model class, and keeps the results.
# Here the second core does that while the first one trains.
$(VENV)/warm: $(VENV)/can-serve
	@echo "Importing vLLM for the first time."
	@VLLM_ASCEND_MTP_SIMULATE=1 $(BIN)/python -c "import vllm.entrypoints.cli.serve; \
		from vllm import ModelRegistry as registry; \
		[registry.models[name].inspect_model_cls() for name in ('DeepseekV3ForCausalLM', 'DeepSeekMTPModel')]"
	@touch $@

$(QUICK_DEMO)/config.json: | $(VENV)/can-serve
	@OMP_NUM_THREADS=1 $(BIN)/python -m vllm_ascend_mtp.cli demo-model $(@D) --quick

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

forking-estimates: install
	OMP_NUM_THREADS=1 $(RUN) -m benchmarks.forking $(FORKING_FLAGS)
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
	SOAK_REQUESTS=5000 $(RUN) -m pytest $(DEVICE) --capture no --timeout 0 \
		tests/load/test_soak.py tests/load/production_soak.py

-include conformance/conformance.mk
