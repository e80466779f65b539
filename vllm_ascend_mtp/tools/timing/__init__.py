"""Times kernels on an NPU, and corrects the simulator's clock by them."""
