"""Guided decoding: from a constraint to a grammar, and from a grammar to each token's mask.

A constraint (`params`) goes to `compiling/`, whose worker processes (`isolation/`) bring its
schemas into a plain form (`schema/`) and write it for one of the `engines/`, in part as rules of
our own (`lark/`). The result is a `grammar`, from which `masks/` makes each step's allowed tokens.
"""

from fd_backends.guided.params import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "StructuredOutputsParams"]
