"""ModelSlim's int8 and int4 checkpoints: `--quantization ascend`."""
