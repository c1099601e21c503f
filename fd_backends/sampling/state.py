"""`SamplingState`: everything that decides one sequence's next token, apart from the logits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, overload

import numpy as np

from fd_backends.contract import Floats, Ints
from fd_backends.guided import bitmask
from fd_backends.guided.masks.guide import Guide
from fd_backends.sampling.builtin import BannedTokens
from fd_backends.sampling.channels import ChannelTracker
from fd_backends.sampling.history import History
from fd_backends.sampling.hook_calls import SparseEdits, call_row, call_sparse, calling
from fd_backends.sampling.hooks import Processor, RowProcessor, SampledToken
from fd_backends.sampling.settings import Settings
from fd_backends.sampling.thinking import Phase, ThinkingTracker, Thought

# Looking a member up in its enum takes as long as a call, and these are needed for every token.
_THINKING, _ANSWERING = Phase.THINKING, Phase.ANSWERING
DRAW_ROW: Final = np.dtype(
    [
        ("temperature", "f4"),
        ("min_p", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("seed", "u8"),
        ("index", "u8"),
    ]
)
QUERY_ROW: Final = np.dtype(
    [
        ("temperature", "f4"),
        ("normalize", "?"),
        ("top_k", "i4"),
        ("entropy", "?"),
        ("processed", "?"),
    ]
)
NO_QUERY: Final = np.array((1, True, -1, False, False), QUERY_ROW).tobytes()


@dataclass(slots=True)
class RowEdits:
    """One row's share of `LogitEdits`."""

    replacement: Floats | None = None
    biases: list[tuple[Ints, Floats]] = field(default_factory=list)
    may_repeat: bool = False
    """Whether one of `biases` may hold an id twice, as only a hook's can."""
    mask: Ints | None = None

    def ban(self, ids: Ints) -> None:
        """Forbid these tokens."""
        self.biases.append((ids, np.full(len(ids), -np.inf, np.float32)))

    def restrict(self, mask: Ints) -> None:
        """Allow only the tokens that this mask allows too."""
        self.mask = mask if self.mask is None else self.mask & mask


class SamplingState:
    """Follows one sequence's tokens, and says how its next logits are to be edited and sampled.

    `prompt` and `output` are the sequence's own, and are only read here. The state moves only when
    a token is sampled, so chunking, recomputation and preemption cannot touch it.
    """

    def __init__(
        self, settings: Settings, prompt: tuple[int, ...], output: Sequence[int], index: int
    ) -> None:
        self.settings = settings
        self.prompt = prompt
        self.index = index
        self.output = output
        self.drafts: tuple[int, ...] = ()
        """In the copy that samples a drafted row, the tokens that it assumes after `output`."""
        marks, channels, phase = settings.thinking_marks, settings.channels, settings.first_phase
        self.thinking = (
            ChannelTracker(marks, channels, phase) if channels else ThinkingTracker(marks, phase)
        )
        self.phase = self.thinking.phase
        self.num_thinking_tokens = 0
        self.guide: Guide | None = None
        self.token_beside_grammar: int | None = None
        """The opening mark's next token, if the present mask allows it and the grammar does not."""
        self.may_inherit_nan = False
        """Whether NaN in its logits could be another's fault, and so must not reach its hooks."""
        self._new_guide: Callable[[bool], Guide] | None = None
        self.needs_row = any(isinstance(hook, RowProcessor) for hook in settings.processors)
        self.may_edit = bool(
            settings.min_tokens
            or settings.processors
            or settings.logit_bias
            or settings.bad_words
            or settings.penalties
            or settings.allowed_mask is not None
            or self.thinking.skips_thinking
        )
        """Whether anything but a guide ever changes its logits."""
        drawing = settings.temperature, settings.min_p, settings.top_k, settings.top_p
        self.draw_row = np.array((*drawing, settings.seed, index), DRAW_ROW).tobytes()
        self.query_row = NO_QUERY
        if settings.query:
            asked = *settings.query, settings.asks_processed
            self.query_row = np.array(asked, QUERY_ROW).tobytes()
        self._history: History | None = None
        self._has_left_grammar = False
        """Set while the reply writes an opening mark that its grammar does not allow."""
        self._hook_edits: list[SparseEdits] | None = None
        """What the processors have said of the next token, so that they are asked only once."""
        self._hooks_have_edited = False
        self._processors = [(hook, _View(self)) for hook in settings.processors]
        self._observers = [(hook, _View(self)) for hook in settings.observers]
        self._masks = [] if settings.allowed_mask is None else [settings.allowed_mask]
        """The masks that hold for every token."""
        for hook, view in (*self._processors, *self._observers):
            with calling(hook):
                hook.start(view)
                if isinstance(hook, BannedTokens):
                    self._masks.append(hook.mask(settings.vocab_size))

    def follow(self, new_guide: Callable[[bool], Guide], *, starts_text: bool) -> None:
        """Put the answer under a grammar. `new_guide` is told whether text comes before it."""
        self.guide = new_guide(self.phase is _THINKING or not starts_text)
        self._new_guide = new_guide

    def keeps_first_space(self) -> bool:
        """Whether its grammar counts a space that starts the answer as a part of it."""
        return bool(self.guide and self.guide.keeps_first_space)

    @property
    def active_guide(self) -> Guide | None:
        """The guide, if it has a say in the next token."""
        return None if self.phase is _THINKING or self._has_left_grammar else self.guide

    @property
    def _is_steered(self) -> bool:
        """Whether it is thinking, and must be led to an answer in good form."""
        return self.phase is _THINKING and bool(self.guide or self.thinking.skips_thinking)

    def history(self) -> tuple[Ints, Floats]:
        """The tokens that penalties apply to, and how often the output has each."""
        if self._history is None:  # Made at the first draw, so that a long queue stays small.
            self._history = History(self.settings.penalized_prompt_ids)
        return self._history.row(self.drafts)

    def edits(self, row: Floats | None) -> RowEdits | None:
        """The edits after the penalties, apart from the grammar's mask.

        With `needs_row`, `row` already has the penalties and `logit_bias`.
        """
        settings = self.settings
        too_early = len(self.output) + len(self.drafts) < settings.min_tokens
        has_own = settings.logit_bias or settings.bad_words or self._masks
        if not (too_early or self.guide or self._processors or has_own or self._is_steered):
            return None
        edits = RowEdits()
        for mask in self._masks:
            edits.restrict(mask)
        if row is None and settings.logit_bias:
            edits.biases.append(settings.logit_bias)
        if self._processors and not (
            self.may_inherit_nan and row is not None and np.isnan(row).any()
        ):
            self._run_processors(edits, row)
        if settings.bad_words:
            self._ban_bad_words(edits)
        # A guided reply cannot end while the model still thinks. After that, its mask decides.
        if (too_early or self.guide) and not self.active_guide:
            edits.ban(settings.stop_array)
        if self._is_steered:
            edits.ban(self.thinking.overrunning_tokens)
            if (required := self.thinking.required_tokens) is not None:
                edits.restrict(bitmask.of(required, settings.vocab_size))
        elif self.guide and self._has_left_grammar and (start := settings.thinking_marks.start):
            ids = np.array([self.thinking.next_token(start)], np.int32)
            edits.restrict(bitmask.of(ids, settings.vocab_size))
        return edits

    def _ban_bad_words(self, edits: RowEdits) -> None:
        longest = max(self.settings.bad_words)
        recent = (*self.output[max(0, len(self.output) - longest) :], *self.drafts)
        for length, endings in self.settings.bad_words.items():
            start = len(recent) - length
            if start >= 0 and (banned := endings.get(recent[start:])) is not None:
                edits.ban(banned)

    def _run_processors(self, edits: RowEdits, row: Floats | None) -> None:
        if row is None:
            for sparse in self.ask_processors():
                edits.biases.append((sparse.ids, sparse.values))
                edits.may_repeat = True
                if sparse.allowed is not None:
                    edits.restrict(bitmask.of(sparse.allowed, self.settings.vocab_size))
            return
        for hook, view in self._processors:
            if isinstance(hook, RowProcessor):
                row = call_row(hook, view, row)
            elif found := call_sparse(hook, view):
                found.apply(row)
        edits.replacement = row

    def ask_processors(self) -> list[SparseEdits]:
        """The processors' edits to the next token, unless `needs_row`. Raises `HookError`."""
        if self._hook_edits is None:
            self._hook_edits = [
                sparse
                for hook, view in self._processors
                if isinstance(hook, Processor) and (sparse := call_sparse(hook, view))
            ]
            self._hooks_have_edited = bool(self._hook_edits)
        return self._hook_edits

    # A drafted row is sampled by a copy that has no hooks. Its token counts only if the
    # processors, once the tokens before it are real, turn out to have no edits for it.

    @property
    def takes_drafts(self) -> bool:
        """Whether the rows after its next one can be sampled ahead, with any hope of counting."""
        is_undecided = self.guide is not None and self.phase is Phase.UNDECIDED
        return not (self.needs_row or self._hooks_have_edited or is_undecided)

    def without_hooks(self) -> SamplingState:
        """A copy for sampling ahead. It is valid until the sequence takes its next token."""
        state = copy.copy(self)
        state._processors, state._observers = [], []
        return state

    def after_draft(self, token: int) -> SamplingState | None:
        """The copy that follows this one by a drafted token. None if the draft must end before it.

        No row is needed after a stop token. Where thinking ends, the grammar starts, in a new step.
        """
        if token in self.settings.stop_ids:
            return None
        state = copy.copy(self)
        state.drafts = (*self.drafts, token)
        if self._is_steered:
            state.thinking = copy.copy(self.thinking)
            state.thinking.advance(token)
            if state.thinking.phase is not _THINKING:
                return None
        return state

    def advance(self, token: int) -> Thought | None:
        """Follow the sequence's newest token. Return None unless it is thinking or a mark."""
        self._hook_edits = None
        if self._history is not None:
            self._history.add(token)
        if self.phase is not _ANSWERING and (thought := self._follow_thinking(token)):
            return thought
        if self.guide and not self._has_left_grammar:
            self.guide.advance(token)
        return None

    def _follow_thinking(self, token: int) -> Thought | None:
        self.num_thinking_tokens += self.phase is _THINKING
        thought = self.thinking.advance(token)
        if self.phase is Phase.UNDECIDED:
            if token == self.token_beside_grammar:
                self._has_left_grammar = self.may_edit = True
            if thought:  # What came before the mark was no part of the answer after all.
                self._has_left_grammar = False
                self.guide = self._new_guide(True) if self._new_guide else None
        self.phase = self.thinking.phase
        # Under a grammar, only white space can follow the last mark within its token.
        return Thought(thought.is_last) if thought and self.guide else thought

    def observe(self, token: SampledToken) -> None:
        """Show the newest token to the request's observers."""
        for hook, view in self._observers:
            with calling(hook):
                hook.observe(view, token)

    def observations(self) -> dict[str, Any]:
        """Each observer's result, by its name."""
        results = {}
        for hook, view in self._observers:
            with calling(hook):
                results[hook.name] = hook.result(view)
        return results


class _ReadOnly(Sequence[int]):
    """Lets a hook read the output as it grows, and not change it."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return repr(self._tokens)

    @overload
    def __getitem__(self, at: int) -> int: ...
    @overload
    def __getitem__(self, at: slice) -> list[int]: ...
    def __getitem__(self, at: int | slice) -> int | list[int]:
        return list(self._tokens[at]) if isinstance(at, slice) else self._tokens[at]


class _View:
    """The `SequenceView` that one hook gets of one sequence."""

    def __init__(self, state: SamplingState) -> None:
        self._sampling = state
        self.prompt_token_ids = state.prompt
        self.output_token_ids = _ReadOnly(state.output)
        self.index = state.index
        self.vocab_size = state.settings.vocab_size
        self.state: dict[str, Any] = {}

    @property
    def end_of_thinking_id(self) -> int | None:
        """The token that ends the thinking, or the next of several that do."""
        end = self._sampling.settings.thinking_marks.end
        return self._sampling.thinking.next_token(end) if end else None

    @property
    def thinking_tokens(self) -> int | None:
        """How many tokens the model has thought so far. None if it is not thinking."""
        return (
            self._sampling.num_thinking_tokens if self._sampling.phase is Phase.THINKING else None
        )
