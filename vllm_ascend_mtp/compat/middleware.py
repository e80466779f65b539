"""Adds HTTP middleware, which vLLM otherwise loads only if the user names it or its plugin."""

import sys
from typing import Any

_added: list[type] = []


def add_middleware(middleware: type) -> None:
    """Add it inside vLLM's own middleware, so that it sees only authenticated requests."""
    app: Any = sys.modules.get("vllm.entrypoints.launchers.app")
    if app is None or middleware in _added:
        return  # This process serves no HTTP, or already has the middleware.
    _added.append(middleware)
    stock = app.init_entrypoints_middleware

    def init(args: Any, server: Any, *more: Any) -> None:
        server.add_middleware(middleware)
        stock(args, server, *more)

    app.init_entrypoints_middleware = init
