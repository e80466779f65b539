"""vLLM takes middleware only from its command line, or from plugins that the user must name."""

import sys
from typing import Any

_added: list[type] = []


def add_middleware(middleware: type) -> None:
    """Inside vLLM's own, so it sees no request that lacks the API key."""
    app: Any = sys.modules.get("vllm.entrypoints.launchers.app")
    if app is None or middleware in _added:
        return  # This process serves no HTTP, or has it already.
    _added.append(middleware)
    stock = app.init_entrypoints_middleware

    def init(args: Any, server: Any, *more: Any) -> None:
        server.add_middleware(middleware)
        stock(args, server, *more)

    app.init_entrypoints_middleware = init
