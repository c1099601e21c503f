"""Checking a prompt and its parameters against the model, before anything is queued."""

from __future__ import annotations

import itertools
import random
from collections import abc
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Final

import numpy as np

from fd_backends.contract import ExpertLayers, Ints, InvalidRequestError
from fd_backends.engine.inputs.model_defaults import Defaults
from fd_backends.engine.inputs.prompts import Prompt, read_cache_salt, read_prompt
from fd_backends.engine.inputs.thinking_marks import find_thinking_marks
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.logprobs import PromptScores
from fd_backends.engine.outputs.reply_parser import ReplyFormat
from fd_backends.engine.outputs.routed_experts import SequenceRoutes, check_volume
from fd_backends.engine.request import Request
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.errors import ContextLengthError
from fd_backends.guided import GuidedDecodingParams, bitmask
from fd_backends.guided.grammar import Vocabulary
from fd_backends.guided.params import constraint_of
from fd_backends.sampling import Observer, Processor, RowProcessor, SamplingParams
from fd_backends.sampling.hook_calls import HookError, make_hooks
from fd_backends.sampling.params import settled
from fd_backends.sampling.settings import RowQuery, Settings
from fd_backends.support import checks
from fd_backends.tokenizer.chat_template import ChatPrompt
from fd_backends.tokenizer.token_table import TokenTable
from fd_backends.tokenizer.tokenizer import Tokenizer
from fd_backends.tool_calls.formats import MARKERS

if TYPE_CHECKING:
    from fd_backends.guided.compiling.compiler import GrammarCompiler

_MAX_LOGPROBS: Final = 1 << 25  # About 6 GB as Python objects.
_MAX_BAD_WORD_TOKENS: Final = 64  # Each token of a reply is looked up once for each length.


@dataclass(kw_only=True)
class InputProcessor:
    """Checks and tokenizes a request, and starts compiling its grammar. Thread-safe."""

    options: EngineOptions
    tokenizer: Tokenizer
    defaults: Defaults
    hooks: abc.Mapping[str, abc.Callable[..., object]]
    max_model_len: int
    cache_slots: int
    """The most slots of the KV cache that one sequence may take."""
    experts: ExpertLayers | None = None

    def __post_init__(self) -> None:
        self._vocab_size = len(self.tokenizer.table.pieces)
        # The prompts of one call tend to share their bad words, and tokenizing them is slow.
        self._bad_words = lru_cache(8)(partial(_spell_bad_words, self.tokenizer))
        self._allowed_mask = lru_cache(8)(partial(_allowed_mask, self.tokenizer.table))
        self._numbers = itertools.count()
        # A generator's state would be copied by a fork, whose children would all draw the same.
        seed = self.options.seed
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self.thinking = find_thinking_marks(self.tokenizer, self.options)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        """The compiler of constraints, which is made when the first one comes."""
        from fd_backends.guided.compiling.compiler import GrammarCompiler  # It loads jsonschema.

        table = self.tokenizer.table
        pieces = table.text_pieces()
        for marker, id_ in self._marker_ids.items():  # `Settings.masked_markers` bans them again.
            pieces[id_] = marker.encode()
        vocabulary = Vocabulary(pieces, drops_first_space=table.drops_first_space)
        return GrammarCompiler(vocabulary, self.options.guided_decoding_backend)

    def close(self) -> None:
        """End the processes that compile grammars, if any were started."""
        if "grammars" in vars(self):
            self.grammars.close()

    @cached_property
    def _marker_ids(self) -> dict[str, int]:
        """The special tokens that some format of tool calls is written with, by their text."""
        pieces, special = self.tokenizer.table.pieces, self.tokenizer.table.special
        texts = {pieces[id_].decode(errors="replace"): id_ for id_ in special if id_ < len(pieces)}
        return {text: id_ for text, id_ in texts.items() if text in MARKERS}

    def _markers_of(self, guided: GuidedDecodingParams | None) -> frozenset[int]:
        """The special tokens that a constraint on tool calls is written with."""
        rules = constraint_of(guided).call_rules if guided else None
        needed = rules.format.markers if rules else ()
        return frozenset(self._marker_ids[text] for text in needed if text in self._marker_ids)

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        request_id: str | None,
        add_special_tokens: bool,
        stream: bool,
        starts_text: bool | None,
        cache_salt: str,
        reply_format: ReplyFormat | None,
    ) -> Request:
        """Do the work of `Engine.prepare`."""
        if not isinstance(params, SamplingParams):
            raise checks.refuse("sampling_params", "a SamplingParams", params)
        params = settled(params, self.options.logprobs_mode)
        assert params.logprobs_mode
        for field in ("stop", "bad_words", "guided_decoding"):
            if getattr(params, field):
                self.tokenizer.require(field)
        text, ids = read_prompt(
            prompt,
            self.tokenizer,
            self.max_model_len,
            add_special_tokens=add_special_tokens,
            keep=self._tokens_to_keep(params),
        )
        chat = text if isinstance(text, ChatPrompt) else None
        if starts_text is None:
            starts_text = chat.opens_reply if chat else self.tokenizer.table.has_no_text(ids)
        max_tokens = self._max_tokens(len(ids), params)
        settings = self._settings(ids, params, max_tokens)
        scores = None
        if params.prompt_logprobs is not None:
            top_k = self._top_k("prompt_logprobs", params.prompt_logprobs, len(ids))
            scores = PromptScores(
                RowQuery.in_mode(params.logprobs_mode, settings.temperature, top_k, params.entropy),
                len(ids),
            )
        experts = self._experts_to_report(params, len(ids) + max_tokens - 1)
        salt = checks.text("cache_salt", cache_salt, may_be_empty=True) + read_cache_salt(prompt)
        new_sequence = partial(
            Sequence, prompt=ids, params=params, settings=settings, cache_salt=salt.encode()
        )
        request_id = str(next(self._numbers)) if request_id is None else request_id
        try:
            sequences = [
                new_sequence(
                    request_id,
                    index,
                    table=self.tokenizer.table,
                    max_tokens=max_tokens,
                    prompt_scores=None if index else scores,
                    streams=stream,
                    starts_text=starts_text,
                    routes=SequenceRoutes(experts) if experts else None,
                )
                for index in range(params.n)
            ]
        except HookError as error:
            field = "observers" if isinstance(error.hook, Observer) else "logits_processors"
            raise InvalidRequestError(field, str(error)) from error
        if reply_format and not reply_format.answer_is_plain:
            for index, sequence in enumerate(sequences):
                # A seed repeats the calls' ids too, while each turn of a chat gets new ones.
                id_seed = f"{settings.seed} {index} {len(ids)}"
                sequence.completion.parser = reply_format.new_parser(id_seed, streams_content=False)
        if self.options.enable_prefix_caching and self.options.block_size:
            sequences[0].hash_prompt(self.options.block_size)
        for sequence in sequences[1:]:
            sequence.share_prompt_hashes(sequences[0])
        guided = params.guided_decoding
        return Request(
            request_id=request_id,
            prompt=text and str(text),
            prompt_token_ids=list(ids),
            sequences=sequences,
            unfinished=set(range(params.n)),
            warnings=chat.warnings if chat else (),
            grammar=self.grammars.compile(constraint_of(guided)) if guided else None,
        )

    def _tokens_to_keep(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        reply = max(1, params.min_tokens) if params.max_tokens is None else params.max_tokens
        if reply >= self.max_model_len:
            raise ContextLengthError.of(
                "truncate_prompt_tokens",
                f"is -1, and a reply of {reply:,} tokens leaves no room for a prompt",
                self.max_model_len,
            )
        return self.max_model_len - reply

    def _max_tokens(self, prompt_length: int, params: SamplingParams) -> int:
        room, wanted = self.max_model_len - prompt_length, params.max_tokens
        if room == 0 and wanted != 0:
            raise ContextLengthError.of(
                "prompt", "fills the context, and leaves no room for a reply", self.max_model_len
            )
        cache_room = self.cache_slots + 1 - prompt_length  # The last token never enters the cache.
        if wanted is None:
            wanted = max(
                1, params.min_tokens, min(self.defaults.max_new_tokens or room, cache_room)
            )
        if (count := min(wanted, room)) > cache_room:
            raise ContextLengthError.of(
                "prompt" if cache_room < min(count, 1) else "max_tokens",
                f"{prompt_length:,} prompt tokens and {count:,} new ones do not fit a cache of "
                f"{self.cache_slots:,}",
                self.cache_slots + 1,
                "raise num_blocks for more",
            )
        if params.min_tokens > count:
            raise ContextLengthError.of(
                "min_tokens",
                f"is {params.min_tokens}, but max_model_len leaves room for {count} tokens",
                self.max_model_len,
            )
        return count

    def _experts_to_report(self, params: SamplingParams, positions: int) -> ExpertLayers | None:
        if not params.return_routed_experts:
            return None
        if self.experts is None:
            raise InvalidRequestError(
                "return_routed_experts", "the model has no experts, or its backend reports none"
            )
        check_volume(self.experts, params.n * positions)
        return self.experts

    def _top_k(self, field: str, asked: int, positions: int) -> int:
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

    def _settings(
        self, prompt: tuple[int, ...], params: SamplingParams, max_tokens: int
    ) -> Settings:
        assert params.logprobs_mode
        table = self.tokenizer.table
        value = {
            key: default if getattr(params, key) is None else getattr(params, key)
            for key, default in self.defaults.sampling.items()
        }
        penalties = (value["repetition_penalty"], params.presence_penalty, params.frequency_penalty)
        bias = params.logit_bias or {}
        bias_ids = checks.token_ids("logit_bias", bias, table.size)
        own_stops = set(checks.token_ids("stop_token_ids", params.stop_token_ids or (), table.size))
        eos = {id_ for id_ in self.defaults.eos_ids if id_ < table.size} - own_stops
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
        observers = make_hooks("observers", params.observers or (), (Observer,), self.hooks)
        if len({observer.name for observer in observers}) < len(observers):
            raise InvalidRequestError(
                "observers", "two have the same name, under which only one result would fit"
            )
        query = None
        if params.logprobs is not None or params.entropy or observers:
            top_k = self._top_k("logprobs", params.logprobs or 0, max_tokens * params.n)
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
                self.hooks,
            ),
            observers=observers,
            allowed_mask=self._allowed_mask(tuple(params.allowed_token_ids or ())),
            text_markers=markers,
            masked_markers=frozenset(self._marker_ids.values()) - markers,
        )


def _allowed_mask(table: TokenTable, allowed: tuple[int, ...]) -> Ints | None:
    ids = _array(checks.token_ids("allowed_token_ids", allowed, table.size))
    return bitmask.of(ids, len(table.pieces)) if allowed else None


def _spell_bad_words(
    tokenizer: Tokenizer, words: abc.Sequence[str]
) -> dict[int, dict[tuple[int, ...], Ints]]:
    """Each word as the tokenizer spells it, with and without a space in front."""
    endings: dict[int, dict[tuple[int, ...], set[int]]] = {}
    pieces = tokenizer.table.pieces
    for word in words:
        for ids in _spellings(tokenizer, word):
            if not ids or max(ids) >= len(pieces):
                raise InvalidRequestError("bad_words", f"{word!r} has no tokens in the model")
            if len(ids) > _MAX_BAD_WORD_TOKENS:
                raise InvalidRequestError(
                    "bad_words", f"{word!r} has more than {_MAX_BAD_WORD_TOKENS} tokens"
                )
            if len(ids) > 1 and pieces[ids[0]] == b" ":
                ids = ids[1:]
            endings.setdefault(len(ids) - 1, {}).setdefault(ids[:-1], set()).add(ids[-1])
    return {
        length: {start: _array(last) for start, last in group.items()}
        for length, group in endings.items()
    }


def _spellings(tokenizer: Tokenizer, word: str) -> abc.Iterator[tuple[int, ...]]:
    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    bare = word.removeprefix(" ") or word
    yield encode(bare)
    yield encode(f" {word.removeprefix(' ')}")
    if tokenizer.table.drops_first_space:  # It puts a space before any text, but not mid-text.
        line, ids = encode("a\n"), encode(f"a\n{bare}")
        if ids[: len(line)] == line and ids != line:
            yield ids[len(line) :]


def _array(ids: abc.Iterable[int]) -> Ints:
    return np.array([*ids], np.int32)
