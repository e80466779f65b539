"""A reasoning parser for the demo model, which thinks until it has named the mill."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser


@ReasoningParserManager.register_module("until-the-mill")
class UntilTheMill(BaseThinkingReasoningParser):
    start_token, end_token = "<|begin|>", "Ġmill"
