"""The plugin's worker, in a process that records. vLLM imports this module in every rank."""

from conformance.recording import recorder

recorder.start()

from vllm_ascend_mtp.worker.worker import AscendWorker  # noqa: E402


class RecordedWorker(AscendWorker):
    pass
