"""Runs in the project's environment, on the simulator, and writes down what the plugin does."""
