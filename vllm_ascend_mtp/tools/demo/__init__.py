"""The small models that the tests and `make serve` run."""
