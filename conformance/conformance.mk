# The real torch-npu gets an environment of its own, because the simulator cannot run beside it.
CONFORMANCE := .cache/conformance
VENDOR_BIN := $(CONFORMANCE)/venv/bin

.PHONY: conformance lint-workflows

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
