"""The model `fd-backends` for lm-eval. Run as a module, this is lm-eval's command line with it."""

from __future__ import annotations

from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import has_bos_prefix, normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from fd_backends import LLM, ConfigError, RequestOutput, SamplingParams


class EngineLM(TemplateLM):
    """Scores and generates with `LLM(pretrained, **options)`, which makes its own batches.

    lm-eval passes `batch_size`, `max_batch_size` and `device` to every model. They choose nothing
    here: use the options `max_num_seqs` and `backend`. A `device` that is a number is the option.
    """

    def __init__(
        self,
        pretrained: str,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: int | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.llm = LLM(pretrained, device=device if isinstance(device, int) else 0, **options)
        self.tokenizer = self.llm.get_tokenizer()
        if self.tokenizer is None:
            raise ConfigError(f"lm-eval needs a tokenizer, and {pretrained} has none")
        self.max_length = self.llm.engine.max_sequence_length

    @property
    def tokenizer_name(self) -> str:
        """What lm-eval caches rendered chats under."""
        return str(self.tokenizer.name_or_path).replace("/", "__")

    @property
    def eot_token_id(self) -> Any:
        """The token that ends a text."""
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> Any:
        """What a text without context is scored after."""
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        """A chat template may have written the first token already."""
        if add_special_tokens is None:
            add_special_tokens = not has_bos_prefix(string, self.tokenizer.bos_token)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> Any:
        """Render a conversation, for `--apply_chat_template`."""
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Each continuation's logprob, and whether it is greedy. A long context loses its start."""
        if any(len(continuation) >= self.max_length for *_, continuation in requests):
            raise ConfigError(f"a continuation does not fit max_model_len={self.max_length}")
        prompts = [(context + rest)[-self.max_length :] for _, context, rest in requests]
        results = self._run(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), disable_tqdm)
        answers = []
        for (key, _, continuation), result in zip(requests, results, strict=True):
            entries = (result.prompt_logprobs or [])[
                len(result.prompt_token_ids) - len(continuation) :
            ]
            scores = [score for one in entries for score in (one or {}).values()]
            answer = sum(one.logprob for one in scores), all(one.rank == 1 for one in scores)
            answers.append(answer)
            if key:
                self.cache_hook.add_partial("loglikelihood", key, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Each whole text's logprob, in windows if it is longer than the context."""
        owners, windows = [], []
        for number, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for pair in get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length - 1, 1
            ):
                owners.append(number)
                windows.append((None, *make_disjoint_window(pair)))
        totals = [0.0] * len(requests)
        answers = self._loglikelihood_tokens(windows, disable_tqdm)
        for number, (logprob, _) in zip(owners, answers, strict=True):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Each reply up to its first stop string. A long context loses its start."""
        prompts, params = [], []
        for request in requests:
            fields = dict(normalize_gen_kwargs(request.args[1], default_max_gen_toks=256))
            if not fields.pop("do_sample", False):
                fields["temperature"] = 0
            stop, count = fields.pop("until", ()), fields.pop("max_gen_toks")
            prompts.append(self.tok_encode(request.args[0]))
            params.append(
                SamplingParams(
                    **fields,
                    stop=[*filter(None, stop)],
                    max_tokens=count,
                    truncate_prompt_tokens=-1,
                )
            )
        return [result.outputs[0].text for result in self._run(prompts, params, disable_tqdm)]

    def _run(self, prompts: list[list[int]], params: Any, quiet: bool) -> list[RequestOutput]:
        results = self.llm.generate(prompts, params, use_tqdm=not quiet)
        if error := next((one.outputs[0].error for one in results if one.outputs[0].error), None):
            raise RuntimeError(f"a request has failed: {error}")
        return results


register_model("fd-backends")(EngineLM)

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
