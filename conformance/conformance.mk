# The real torch-npu gets an environment of its own, because the simulator cannot run beside it.
CONFORMANCE := .cache/conformance
VENDOR_BIN := $(CONFORMANCE)/venv/bin

.PHONY: conformance lint-workflows vendor-tests

$(CONFORMANCE)/venv/installed: conformance/requirements.txt constraints.txt | install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(VENDOR_BIN)/python --constraint constraints.txt \
		--requirement conformance/requirements.txt
	touch $@

conformance: lint-workflows
	$(BIN)/python -m conformance $(CONFORMANCE) $(CONFORMANCE_FLAGS)

lint-workflows: $(CONFORMANCE)/venv/installed
	$(VENDOR_BIN)/check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml
	$(VENDOR_BIN)/zizmor --offline --quiet --strict-collection .github/workflows

# Runs code from the checkouts that it is given, and so is no part of CI.
vendor-tests: install
	$(BIN)/python -m conformance.vendor_tests $(VENDOR_TESTS_FLAGS) \
		--op-plugin "$(or $(OP_PLUGIN),$(error Name a checkout of Ascend/op-plugin, as in OP_PLUGIN=DIR))" \
		$(if $(OPS_TRANSFORMER),--ops-transformer "$(OPS_TRANSFORMER)")
