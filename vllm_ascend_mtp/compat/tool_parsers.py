"""DeepSeek-V3's and V3.1's tool parsers, adapted to steps that yield several tokens.

While streaming, vLLM's parsers do one thing per call: open a tool call, name it, or extend its
arguments. They drop the rest of the delta, such as text before the tool call. These subclasses
therefore split each delta, and pass on one piece at a time.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from typing_extensions import override
from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.tool_parsers.abstract_tool_parser import ToolParser
from vllm.tool_parsers.deepseekv3_tool_parser import DeepSeekV3ToolParser
from vllm.tool_parsers.deepseekv31_tool_parser import DeepSeekV31ToolParser

_MARKER = "<\uff5ctool\u2581[^<>]*>"
_CUTS = re.compile(f"({_MARKER}|\n)")


class _PieceByPiece(ToolParser):
    @override
    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: Any,
    ) -> DeltaMessage | None:
        text, ids, whole = previous_text, self._markers(previous_text), DeltaMessage()
        for piece in filter(None, _CUTS.split(delta_text)):
            new = self._markers(piece)
            part = super().extract_tool_calls_streaming(
                text, text + piece, piece, ids, ids + new, new, request
            )
            text, ids = text + piece, ids + new
            if part is not None:
                _append(whole, part)
        return whole if whole.content or whole.tool_calls else None

    def _markers(self, text: str) -> list[int]:
        """The token ids of the tool markers in `text`. The parsers look for no other tokens."""
        return [self.vocab[each] for each in re.findall(_MARKER, text) if each in self.vocab]


def _append(whole: DeltaMessage, part: DeltaMessage) -> None:
    if part.content:
        whole.content = (whole.content or "") + part.content
    for call in part.tool_calls or ():
        if whole.tool_calls and whole.tool_calls[-1].index == call.index:
            function = whole.tool_calls[-1].function
            function.arguments = (function.arguments or "") + (call.function.arguments or "")
        else:
            whole.tool_calls = [*(whole.tool_calls or ()), call]


class V3Parser(_PieceByPiece, DeepSeekV3ToolParser):
    pass


class V31Parser(_PieceByPiece, DeepSeekV31ToolParser):
    pass
