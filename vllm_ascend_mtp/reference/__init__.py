"""Plain fp32 oracles and the demo checkpoint. Nothing here imports the plugin or vLLM."""
