"""What the engine returns. A step gives each request's delta; `RequestOutput.add` joins them.

They are msgspec structs, because a step makes thousands. Python's garbage collector does not track
them, and so never stalls a device while it walks a long run's logprobs.
"""

from __future__ import annotations

from typing import Any, Final, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort", "error"]
ErrorCode = Literal[
    "all_tokens_banned", "hook_failed", "grammar_refused", "grammar_too_slow", "constraint_not_met",
    "logits_not_finite", "invalid_token_drawn", "grammar_failed", "step_failed",
]  # fmt: skip
"""Why a sample ended with an error. Later releases may add codes."""
ENGINE_FAULTS: Final[frozenset[ErrorCode]] = frozenset(
    {"logits_not_finite", "invalid_token_drawn", "grammar_failed", "step_failed"}
)
"""The codes that are no fault of the request."""


class SampleError(NamedTuple):
    """Why one sample has failed."""

    code: ErrorCode
    message: str


class Logprob(Struct, frozen=True, gc=False):
    """One token's score at one position."""

    logprob: float
    """In the `_logits` modes, the logit."""
    rank: int
    """From 1. Of two equally likely tokens, the lower id comes first."""
    decoded_token: str
    token_bytes: bytes
    """Exact even where the token is part of a character, and `decoded_token` shows U+FFFD."""


class SamplingMask(Struct, gc=False):
    """The tokens that each of a sample's draws chose among, in vLLM's form."""

    token_ids: list[list[int]] = []
    """For each token, the rising ids that survived bans, `min_p`, `top_k` and `top_p`."""


class CompletionOutput(Struct, kw_only=True, gc=False):
    """One sample of a request: all of it, or in a stream the part that is new."""

    index: int
    text: str = ""
    answer: str = ""
    """The part of `text` after the model's thinking, which a constraint applies to.

    In a chat, it is without the tags that some families write around it, such as `<response>`.
    """
    token_ids: list[int] = []
    """Every token drawn, a final stop token included."""
    logprobs: list[dict[int, Logprob]] | None = None
    """For each token: the token itself, then the top ones in order."""
    cumulative_logprob: float | None = None
    entropy: list[float] | None = None
    """For each token, in nats."""
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The entry of `stop` or `stop_token_ids` that ended it."""
    error: str | None = None
    """The cause, if `finish_reason` is "error"."""
    observations: dict[str, Any] = {}
    """Each observer's result, by its name."""
    error_code: ErrorCode | None = None
    """The kind of `error`, for a program to act on."""
    tool_calls: list[dict[str, Any]] = []
    """Once a chat with `tools` has finished: the calls in `answer`, in OpenAI's format."""
    sampling_mask: SamplingMask | None = None
    """Set with `return_sampling_mask`."""
    routed_experts: NDArray[Any] | None = None
    """If asked for, and once the sample has finished: the ids of each token's experts.

    The shape is [tokens, layers, top_k], for the prompt and the reply together, less the last
    token, which is never an input. A layer without experts holds zeros.
    """

    def __eq__(self, other: object) -> bool:
        """Compare field by field, as a struct does, which would raise for two arrays."""
        if not isinstance(other, CompletionOutput):
            return NotImplemented
        *own, own_experts = astuple(self)
        *others, other_experts = astuple(other)
        return own == others and np.array_equal(own_experts, other_experts)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def add(self, later: CompletionOutput) -> None:
        """Append the same sample's next delta."""
        self.text += later.text
        self.answer += later.answer
        self.token_ids += later.token_ids
        if self.logprobs is not None:
            self.logprobs += later.logprobs or ()
        if self.entropy is not None:
            self.entropy += later.entropy or ()
        if self.sampling_mask and later.sampling_mask:
            self.sampling_mask.token_ids += later.sampling_mask.token_ids
        self.cumulative_logprob = later.cumulative_logprob
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        self.error, self.error_code = later.error, later.error_code
        self.observations, self.tool_calls = later.observations, later.tool_calls
        self.routed_experts = later.routed_experts


class RequestOutput(Struct, kw_only=True, gc=False):
    """A request's result, or in a stream what one step has added to it."""

    request_id: str
    prompt: str | None
    """None if it was given as token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """One entry per prompt token, the first None. Of a stream, only the first output has them."""
    prompt_entropy: list[float | None] | None = None
    """The entropy of the distribution that each of `prompt_logprobs` comes from."""
    num_cached_tokens: int = 0
    """The prompt tokens that the prefix cache spared."""
    warnings: tuple[str, ...] = ()
    weight_version: str | None = None
    """The weights that made all of it; "0" before any update. None if it never started."""
    num_drafted_tokens: int = 0
    """With speculative decoding, the drafts that have been verified so far, in all its samples."""
    num_accepted_tokens: int = 0
    """How many of those were the tokens that the model drew."""

    def add(self, later: RequestOutput) -> None:
        """Append the same request's next output."""
        by_index = {output.index: output for output in self.outputs}
        for output in later.outputs:
            if (earlier := by_index.setdefault(output.index, output)) is not output:
                earlier.add(output)
        self.outputs = [by_index[index] for index in sorted(by_index)]
        self.finished = later.finished
        self.num_drafted_tokens = later.num_drafted_tokens
        self.num_accepted_tokens = later.num_accepted_tokens
