"""A `rollout_func` with which TRL's `GRPOTrainer` generates on this engine."""

from __future__ import annotations

from typing import Any

from fd_backends import LLM, LoraAdapter, SamplingParams


class Rollout:
    """Pass `Rollout(LLM(model))` to the trainer as `rollout_func`, and leave `use_vllm` off.

    It samples with the trainer's settings, and sends the weights whenever a step has changed them.
    `generation_kwargs` in the trainer's config may hold any field of `SamplingParams` but `n`,
    `logprobs` and `logprobs_mode`.
    """

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._loaded_step: int | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Draw one reply for each prompt. The trainer has repeated each for its group."""
        if self._loaded_step != (step := trainer.state.global_step):
            policy = trainer.accelerator.unwrap_model(trainer.model)
            self.llm.update_weights(_weights(policy), version=step)
            self._loaded_step = step
        ids = [{"prompt_token_ids": _tokenize(prompt, trainer)} for prompt in prompts]
        results = self.llm.generate(ids, _params(trainer.args), use_tqdm=False)
        outputs = [result.outputs[0] for result in results]
        if error := next((output.error for output in outputs if output.error), None):
            raise RuntimeError(f"a rollout has failed: {error}")
        rollout: dict[str, list[Any]] = {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [
                [next(iter(entries.values())).logprob for entries in output.logprobs or ()]
                for output in outputs
            ],
        }
        if masks := [output.sampling_mask.token_ids for output in outputs if output.sampling_mask]:
            rollout["sampling_mask"] = masks
        return rollout


def _weights(policy: Any) -> Any:
    if not hasattr(policy, "peft_config"):
        return policy.state_dict()
    from peft import get_peft_model_state_dict

    name = policy.active_adapter
    tensors = get_peft_model_state_dict(policy, adapter_name=name)
    return LoraAdapter(tensors, policy.peft_config[name], merged=False)


def _tokenize(prompt: Any, trainer: Any) -> Any:
    """With the trainer's own tokenizer, so that both see the same ids."""
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        return tokenizer(text=prompt)["input_ids"]
    return tokenizer.apply_chat_template(
        prompt,
        tools=trainer.tools or None,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        return_dict=True,
        **trainer.chat_template_kwargs,
    )["input_ids"]


def _params(args: Any) -> SamplingParams:
    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    fields = {name: value for name in names if (value := getattr(args, name)) is not None}
    fields |= {"max_tokens": args.max_completion_length} | (args.generation_kwargs or {})
    return SamplingParams(**fields, n=1, logprobs=0, logprobs_mode="processed_logprobs")
