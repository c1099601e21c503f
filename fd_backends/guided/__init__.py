"""Guided decoding: from a constraint to a grammar, and from a grammar to each token's mask."""

from fd_backends.guided.params import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "StructuredOutputsParams"]
