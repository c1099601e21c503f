"""`InputProcessor`: from a prompt and its parameters to a `Request` that fits the model."""

from __future__ import annotations

import itertools
from collections import abc
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fd_backends.contract import ExpertLayers, InvalidRequestError
from fd_backends.engine.inputs.model_defaults import Defaults
from fd_backends.engine.inputs.prompts import Prompt, read_cache_salt, read_prompt
from fd_backends.engine.inputs.sampling_settings import SettingsBuilder
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.logprobs import PromptScores
from fd_backends.engine.outputs.reply_parser import ReplyFormat
from fd_backends.engine.outputs.routed_experts import SequenceRoutes, check_volume
from fd_backends.engine.request import Request
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.errors import ContextLengthError
from fd_backends.guided.grammar import Vocabulary
from fd_backends.guided.params import constraint_of
from fd_backends.sampling import Observer, SamplingParams
from fd_backends.sampling.hook_calls import HookError
from fd_backends.sampling.params import settled
from fd_backends.sampling.settings import RowQuery
from fd_backends.support import checks
from fd_backends.tokenizer.chat_template import ChatPrompt
from fd_backends.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from fd_backends.guided.compiling.compiler import GrammarCompiler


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
    max_logprobs: int | None = None
    """The backend's `RunnerLimits.max_logprobs`."""

    def __post_init__(self) -> None:
        self.settings = SettingsBuilder(
            self.options, self.tokenizer, self.defaults, self.hooks, self.max_logprobs
        )
        self._numbers = itertools.count()

    @cached_property
    def grammars(self) -> GrammarCompiler:
        """The compiler of constraints, which is made when the first one comes."""
        from fd_backends.guided.compiling.compiler import GrammarCompiler  # It loads jsonschema.

        table = self.tokenizer.table
        pieces = table.text_pieces()
        for marker, id_ in self.settings.marker_ids.items():
            pieces[id_] = marker.encode()  # `Settings.masked_markers` bans them again.
        vocabulary = Vocabulary(pieces, drops_first_space=table.drops_first_space)
        return GrammarCompiler(vocabulary, self.options.guided_decoding_backend)

    def close(self) -> None:
        """End the processes that compile grammars, if any were started."""
        if "grammars" in vars(self):
            self.grammars.close()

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
        settings = self.settings.build(ids, params, max_tokens)
        scores = None
        if params.prompt_logprobs is not None:
            top_k = self.settings.top_k("prompt_logprobs", params.prompt_logprobs, len(ids))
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
