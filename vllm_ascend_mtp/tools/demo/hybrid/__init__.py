"""Builds the Qwen3.5 and Qwen3-Next demos, whose layers are recurrent or full attention."""
