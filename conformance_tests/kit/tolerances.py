"""The limits on error. They belong to the suite: no backend or option changes them.

The one exception is a kernel's stated `LowerPrecision`, which the report shows.
"""

from __future__ import annotations

from typing import Final, NamedTuple


class Tolerance(NamedTuple):
    """The errors that are allowed in one dtype."""

    op: float
    """On one op's result, as a share of its row's largest value: a few roundings of the type."""
    logprob: float
    """In nats, on a tiny model's logprobs, logits and entropies."""
    real_logprob: float
    """The same on a real model, which is deeper."""


TOLERANCES: Final = {
    "float32": Tolerance(op=2e-5, logprob=2e-4, real_logprob=1e-3),
    "float16": Tolerance(op=4e-3, logprob=0.06, real_logprob=0.15),
    "bfloat16": Tolerance(op=3e-2, logprob=0.5, real_logprob=1.0),
}

# Sampling is done in float32 whatever the model computes in.
SAMPLED_VALUE: Final = 5e-5
"""On an edited logit, a logprob or an entropy, when the logits themselves are given."""
SAMPLED_MASS: Final = 5e-5
"""How far u may lie outside the drawn token's interval. The contract allows float32 sums in blocks:
over 152k ids that is some 800 additions in a row, each of which may lose 6e-8."""

# In a 16-bit type, an error is also held beside that of a correct implementation in the same type.
OP_ERROR_FACTOR: Final = 3
"""For one op. Rounding at other places stays under 2; a 16-bit sum of 30 parts is over 3."""
MODEL_ERROR_FACTOR: Final = 4
"""For a model's logprobs, whose errors vary more, since a few rows have most of them."""

ROUTER_MARGINS: Final = {"float32": 1e-4, "float16": 0.015, "bfloat16": 0.12}
"""Rounding may send a token to another expert if two lie closer than this, as a share of the spread
of their scores. Such a row is left out of a comparison, and no limit above is widened for it."""

# Where activations are rounded to 8 bits, the least difference can send one to the other code.
ROUNDED_OP: Final = 1 / 127
"""On the experts' result, whose inner activations no check can give: one code of one value."""
ROUNDED_LOGPROB: Final = 0.5
"""In nats, against a reference with float activations. 8 bits are as precise as bfloat16, whose
limit this is. The ops tier checks the rounding itself, exactly."""

AS_PRECISE_AS: Final = {"float16": "float16", "bfloat16": "bfloat16", "int8": "bfloat16"}
"""By the type of a narrow cache, the dtype whose limits hold beside a reference with an exact one,
and where RoPE's last bit can send a key to another code. `attention` itself gets no such room."""
