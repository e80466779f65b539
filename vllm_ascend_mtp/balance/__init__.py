"""Expert balance: counting the load, redundant experts, placements, and moving experts live."""
