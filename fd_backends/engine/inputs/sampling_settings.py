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
from fd_backends.engine.inputs.thinking_marks import find_thinking_marks
from fd_backends.engine.options import EngineOptions
from fd_backends.guided import GuidedDecodingParams, bitmask
from fd_backends.guided.params import constraint_of
from fd_backends.sampling import Observer, Processor, RowProcessor, SamplingParams
from fd_backends.sampling.hook_calls import make_hooks
from fd_backends.sampling.settings import RowQuery, Settings
from fd_backends.support import checks
from fd_backends.tokenizer.token_table import TokenTable
from fd_backends.tokenizer.tokenizer import Tokenizer
from fd_backends.tool_calls.formats import MARKERS

_MAX_LOGPROBS: Final = 1 << 25  # About 6 GB as Python objects.


class SettingsBuilder:
    """Checks sampling parameters against the model, and fills in its defaults. Thread-safe."""

    def __init__(
        self,
        options: EngineOptions,
        tokenizer: Tokenizer,
        defaults: Defaults,
        hooks: abc.Mapping[str, abc.Callable[..., object]],
    ) -> None:
        self.thinking = find_thinking_marks(tokenizer, options)
        self._table, self._defaults, self._hooks = tokenizer.table, defaults, hooks
        self._vocab_size = len(tokenizer.table.pieces)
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
        eos = {id_ for id_ in self._defaults.eos_ids if id_ < table.size} - own_stops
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
        markers = self._markers_of(params.guided_decoding)
        return Settings(
            vocab_size=self._vocab_size,
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            temperature=value["temperature"],
            min_p=value["min_p"],
            top_k=value["top_k"] if 0 < value["top_k"] < table.size else 0,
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
            first_phase=self.thinking.first_phase(prompt, table.special, params.enable_thinking),
            processors=make_hooks(
                "logits_processors",
                params.logits_processors or (),
                (Processor, RowProcessor),
                self._hooks,
            ),
            observers=observers,
            allowed_mask=self._allowed_mask(tuple(params.allowed_token_ids or ())),
            text_markers=markers,
            masked_markers=frozenset(self.marker_ids.values()) - markers,
        )

    def top_k(self, field: str, asked: int, positions: int) -> int:
        """How many top logprobs a field asks for at each position, if they are not too many."""
        if asked > self._vocab_size:
            raise InvalidRequestError(
                field, f"is {asked}, but the model has {self._vocab_size} tokens; -1 asks for all"
            )
        top_k = self._vocab_size if asked == -1 else asked
        if top_k * positions > _MAX_LOGPROBS:
            raise InvalidRequestError(
                field,
                f"asks for {top_k:,} values at each of {positions:,} tokens, "
                f"and the limit is {_MAX_LOGPROBS:,} in all",
            )
        return top_k

    @cached_property
    def marker_ids(self) -> dict[str, int]:
        """The special tokens that some format of tool calls is written with, by their text."""
        pieces, special = self._table.pieces, self._table.special
        texts = {pieces[id_].decode(errors="replace"): id_ for id_ in special if id_ < len(pieces)}
        return {text: id_ for text, id_ in texts.items() if text in MARKERS}

    def _markers_of(self, guided: GuidedDecodingParams | None) -> frozenset[int]:
        """The special tokens that a constraint on tool calls is written with."""
        rules = constraint_of(guided).call_rules if guided else None
        needed = rules.format.markers if rules else ()
        return frozenset(self.marker_ids[text] for text in needed if text in self.marker_ids)


def _allowed_mask(table: TokenTable, allowed: tuple[int, ...]) -> Ints | None:
    ids = _array(checks.token_ids("allowed_token_ids", allowed, table.size))
    return bitmask.of(ids, len(table.pieces)) if allowed else None


def _array(ids: abc.Iterable[int]) -> Ints:
    return np.array([*ids], np.int32)
