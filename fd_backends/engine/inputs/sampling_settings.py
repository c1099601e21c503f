"""From a request's `SamplingParams` to the `Settings` that its samples are drawn with."""

from __future__ import annotations

import random
from collections import abc
from functools import cached_property, lru_cache, partial
from typing import Final

import numpy as np

from fd_backends.contract import Ints, InvalidRequestError
from fd_backends.engine.inputs.bad_words import spell_bad_words
from fd_backends.engine.inputs.model_defaults import Defaults
from fd_backends.engine.inputs.thinking_marks import (
    find_channels,
    find_thinking_marks,
    format_in_vocabulary,
)
from fd_backends.engine.options import EngineOptions
from fd_backends.guided import bitmask
from fd_backends.guided.params import constraint_of
from fd_backends.sampling import Observer, Processor, RowProcessor, SamplingParams
from fd_backends.sampling.channels import Channels
from fd_backends.sampling.hook_calls import make_hooks
from fd_backends.sampling.settings import RowQuery, Settings
from fd_backends.sampling.thinking import Phase
from fd_backends.support import checks
from fd_backends.tokenizer.token_table import TokenTable
from fd_backends.tokenizer.tokenizer import Tokenizer
from fd_backends.tool_calls.formats import MARKERS, CallFormat

_MAX_LOGPROBS: Final = 1 << 25  # About 6 GB as Python objects.


class SettingsBuilder:
    """Checks sampling parameters against the model, and fills in its defaults. Thread-safe."""

    def __init__(
        self,
        options: EngineOptions,
        tokenizer: Tokenizer,
        defaults: Defaults,
        hooks: abc.Mapping[str, abc.Callable[..., object]],
        max_logprobs: int | None,
    ) -> None:
        """`max_logprobs` is the most top tokens that the backend lists, if it has a limit."""
        self.thinking = find_thinking_marks(tokenizer, options)
        self._channels = find_channels(tokenizer, self.thinking)
        self._own_format = own = format_in_vocabulary(tokenizer)
        self._eos_ids = {id_ for id_ in defaults.eos_ids if id_ < tokenizer.table.size}
        self._eos_ids |= {
            tokenizer.token_id(text) or 0 for text in (own.stop_tokens if own else ())
        }
        if self._channels:  # It ends each message of a reply, and the answer is still to come.
            self._eos_ids.discard(self._channels.end)
        self._table, self._defaults, self._hooks = tokenizer.table, defaults, hooks
        self._vocab_size = len(tokenizer.table.pieces)
        self._max_listed = max_logprobs or self._vocab_size
        # The prompts of one call tend to share their bad words, and tokenizing them is slow.
        self._bad_words = lru_cache(8)(partial(spell_bad_words, tokenizer))
        self._allowed_mask = lru_cache(8)(partial(_allowed_mask, tokenizer.table))
        # A generator's state would be copied by a fork, whose children would all draw the same.
        self._seeds = random.SystemRandom() if options.seed is None else random.Random(options.seed)

    def build(self, prompt: tuple[int, ...], params: SamplingParams, max_tokens: int) -> Settings:
        """Return a request's settings. Raises `InvalidRequestError`."""
        assert params.logprobs_mode
        table = self._table
        value = {
            key: default if getattr(params, key) is None else getattr(params, key)
            for key, default in self._defaults.sampling.items()
        }
        penalties = (value["repetition_penalty"], params.presence_penalty, params.frequency_penalty)
        bias = params.logit_bias or {}
        bias_ids = checks.token_ids("logit_bias", bias, table.size)
        own_stops = set(checks.token_ids("stop_token_ids", params.stop_token_ids or (), table.size))
        eos = self._eos_ids - own_stops
        stops = own_stops if params.ignore_eos and not params.guided_decoding else own_stops | eos
        if params.guided_decoding and not stops:
            raise InvalidRequestError(
                "guided_decoding", "needs a stop token, and the model has none; give stop_token_ids"
            )
        if params.enable_thinking and self.thinking.end is None:
            raise InvalidRequestError(
                "enable_thinking",
                "the model has no </think> mark; name its own with the option reasoning_end",
            )
        observers = make_hooks("observers", params.observers or (), (Observer,), self._hooks)
        if len({observer.name for observer in observers}) < len(observers):
            raise InvalidRequestError(
                "observers", "two have the same name, under which only one result would fit"
            )
        query = None
        if params.logprobs is not None or params.entropy or observers:
            top_k = self.top_k("logprobs", params.logprobs or 0, max_tokens * params.n)
            query = RowQuery.in_mode(
                params.logprobs_mode, value["temperature"], top_k, params.entropy or bool(observers)
            )
        rules = constraint_of(params.guided_decoding).call_rules if params.guided_decoding else None
        call_format = rules.format if rules else None
        markers = self._markers_of(call_format)
        phase, channels = self._start(prompt, params.enable_thinking, call_format)
        may_think = channels or phase is not Phase.ANSWERING
        kept = value["top_k"] if 0 < value["top_k"] < table.size else 0
        return Settings(
            vocab_size=self._vocab_size,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            temperature=value["temperature"],
            min_p=value["min_p"],
            top_k=kept,
            top_p=value["top_p"],
            penalties=None if penalties == (1, 0, 0) else penalties,
            penalized_prompt_ids=np.unique(_array(prompt if penalties[0] != 1 else ())),
            logit_bias=(_array(bias_ids), np.array([*bias.values()], np.float32)) if bias else None,
            bad_words=self._bad_words(tuple(params.bad_words or ())),
            stop_ids=frozenset(stops),
            stop_array=_array(stops),
            min_tokens=params.min_tokens,
            ignored_eos=_array(eos if params.ignore_eos else ()),
            query=query,
            asks_processed=params.logprobs_mode.startswith("processed"),
            thinking_marks=self.thinking,
            first_phase=phase,
            channels=channels,
            processors=make_hooks(
                "logits_processors",
                params.logits_processors or (),
                (Processor, RowProcessor),
                self._hooks,
            ),
            observers=observers,
            allowed_mask=self._allowed_mask(tuple(params.allowed_token_ids or ())),
            max_survivors=self._max_survivors(
                params, kept if value["temperature"] else 1, max_tokens
            ),
            text_markers=markers | self._ids_in_thinking_marks if may_think else markers,
            masked_markers=frozenset(self.marker_ids.values()) - markers,
        )

    def top_k(self, field: str, asked: int, positions: int) -> int:
        """How many top logprobs a field asks for at each position, if they are not too many."""
        if asked > self._vocab_size:
            raise InvalidRequestError(
                field, f"is {asked}, but the model has {self._vocab_size} tokens; -1 asks for all"
            )
        top_k = self._vocab_size if asked == -1 else asked
        if top_k > self._max_listed:
            raise InvalidRequestError(
                field,
                f"asks for {top_k:,} top tokens, and the backend states the limit "
                f"max_logprobs={self._max_listed}",
            )
        if top_k * positions > _MAX_LOGPROBS:
            raise InvalidRequestError(
                field,
                f"asks for {top_k:,} values at each of {positions:,} tokens, "
                f"and the limit is {_MAX_LOGPROBS:,} in all",
            )
        return top_k

    def _max_survivors(self, params: SamplingParams, top_k: int, max_tokens: int) -> int:
        if not params.return_sampling_mask:
            return 0
        count, positions = top_k or self._table.size, max_tokens * params.n
        if count > self._max_listed:
            raise InvalidRequestError(
                "return_sampling_mask",
                f"may hold {count:,} ids, and the backend states the limit "
                f"max_logprobs={self._max_listed}; lower top_k to that",
            )
        if count * positions > _MAX_LOGPROBS:
            raise InvalidRequestError(
                "return_sampling_mask",
                f"may hold {count:,} ids at each of {positions:,} tokens, and the limit is "
                f"{_MAX_LOGPROBS:,} in all; lower top_k",
            )
        return count

    @cached_property
    def marker_ids(self) -> dict[str, int]:
        """The special tokens that some format of tool calls is written with, by their text."""
        pieces, special = self._table.pieces, self._table.special
        texts = {pieces[id_].decode(errors="replace"): id_ for id_ in special if id_ < len(pieces)}
        known = MARKERS.union(self._own_format.markers if self._own_format else ())
        return {text: id_ for text, id_ in texts.items() if text in known}

    @cached_property
    def _ids_in_thinking_marks(self) -> frozenset[int]:
        """A family's own marks mix special tokens with words, so they are found only whole."""
        marks = self._own_format and self._own_format.thinking_marks
        text, pieces = "".join(marks or ()).encode(), self._table.pieces
        special = (id_ for id_ in self._table.special if id_ < len(pieces))
        return frozenset(id_ for id_ in special if pieces[id_] and pieces[id_] in text)

    def _start(
        self, prompt: tuple[int, ...], enabled: bool | None, call_format: CallFormat | None
    ) -> tuple[Phase, Channels | None]:
        """Return the reply's first phase, and the channels if a tracker must follow its headers."""
        if not (channels := self._channels):
            return self.thinking.first_phase(prompt, self._table.special, enabled), None
        place = channels.place_of(prompt, self._table.pieces)
        if place is not Phase.UNDECIDED and enabled is not None:
            place = Phase.THINKING if enabled else Phase.ANSWERING
        # The grammar of calls has the headers in it, since they name the function.
        is_tracked = place is not Phase.ANSWERING and not (call_format and call_format.headers)
        return Phase.ANSWERING if enabled is False else place, channels if is_tracked else None

    def _markers_of(self, call_format: CallFormat | None) -> frozenset[int]:
        """The special tokens that a constraint on tool calls is written with."""
        needed = call_format.markers if call_format else ()
        return frozenset(self.marker_ids[text] for text in needed if text in self.marker_ids)


def _allowed_mask(table: TokenTable, allowed: tuple[int, ...]) -> Ints | None:
    ids = _array(checks.token_ids("allowed_token_ids", allowed, table.size))
    return bitmask.of(ids, len(table.pieces)) if allowed else None


def _array(ids: abc.Iterable[int]) -> Ints:
    return np.array([*ids], np.int32)
