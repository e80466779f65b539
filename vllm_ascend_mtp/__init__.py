"""A vLLM platform plugin for Ascend NPUs."""


def register() -> str | None:
    return None
