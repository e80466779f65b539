PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
DEMO ?= .cache/demo-model
PORT ?= 8000
COMPILE_BYTECODE ?= 1

LOOPBACK := VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1
TWO_AT_ONCE := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install demo-parser demo-hybrid serve lint quick test test-npu bench estimates fit matrix matrix-plan soak

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	UV_COMPILE_BYTECODE=$(COMPILE_BYTECODE) $(BIN)/uv pip install --python $(BIN)/python \
		--constraint constraints.txt --editable '.[dev]'
ifeq ($(wildcard /dev/davinci_manager),)
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --editable '.[tcp]'
	@# Only disaggregated prefill needs these libraries, so going without them is no failure.
	@$(BIN)/python -c 'import mooncake.engine' 2>/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq \
			&& apt-get install -qq -y libibverbs1 libnuma1 libcurl4; } \
		|| echo "For disaggregated prefill, install libibverbs1, libnuma1 and libcurl4."
endif
	touch $@

# From the tests' model, so that a checkout trains only once.
$(DEMO)/config.json: | install
	base=$$($(BIN)/python -m tests.demo_checkpoint deepseek-v3) \
		&& $(BIN)/vllm-ascend-mtp demo-model $(DEMO) --base "$$base"

demo-parser: install
	$(BIN)/python -m tests.demo_checkpoint page-parser

demo-hybrid: install
	$(BIN)/python -m tests.demo_checkpoint qwen3.5

serve: install $(DEMO)/config.json
	VLLM_ASCEND_MTP_SIMULATE=1 $(LOOPBACK) $(BIN)/vllm serve $(DEMO) --served-model-name demo \
		--host 127.0.0.1 --port $(PORT) \
		--speculative-config '{"method":"mtp","num_speculative_tokens":3}'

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
