"""Imported once, by the process that each engine run is forked from.

The plugin's worker is left out, because the recorder must start before it is imported.
"""

import gc

gc.disable()

import vllm.compilation.backends  # noqa: E402
import vllm.entrypoints.launchers.launcher  # noqa: E402
import vllm.v1.engine.core  # noqa: E402, F401

import conformance.recording.engine  # noqa: E402, F401

gc.freeze()
gc.enable()
