"""TRL and lm-eval, unchanged, on the plugin. Our own adapter for TRL is here for TRL's sake."""

import datasets
import peft
import pytest
import torch
import trl

from fd_backends.integrations.trl import Rollout
from tests.integrations import evaluating

with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])


@pytest.fixture
def model(unpadded_model):
    return unpadded_model


def take_two_steps(model, folder, lora, rollout_func=None, chat=False, **options):
    texts = ["the cat", "yes or no", "one two", "a b c"]
    prompts = [[{"role": "user", "content": text}] for text in texts] if chat else texts
    config = trl.GRPOConfig(
        output_dir=folder,
        max_steps=2,
        learning_rate=3e-3,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        temperature=0.9,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        **options,
    )
    trainer = trl.GRPOTrainer(
        model=str(model.folder),
        args=config,
        reward_funcs=lambda completion_ids, **_: [float(ids[0] % 7) for ids in completion_ids],
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=peft.LoraConfig(r=4, target_modules="all-linear") if lora else None,
        rollout_func=rollout_func,
    )
    trainer.train()
    steps = trainer.state.log_history[:2]
    assert all(step["grad_norm"] > 0 for step in steps)
    return trainer, steps


@with_and_without_lora
def test_grpo_trains_with_vllm_colocated(model, tmp_path, lora):
    """The LoRA run also sleeps, and filters, so that TRL asks for the sampling mask."""
    more = {"top_k": 5, "top_p": 0.9, "vllm_enable_sleep_mode": True} if lora else {}
    trainer, steps = take_two_steps(
        model, tmp_path, lora, use_vllm=True, vllm_mode="colocate", vllm_max_model_length=64, **more
    )
    trainer.vllm_generation.llm.llm_engine.engine_core.shutdown()
    assert trainer.vllm_generation.return_sampling_mask == lora
    assert max(step["sampling/sampling_logp_difference/max"] for step in steps) < 1e-4


@with_and_without_lora
def test_grpo_trains_with_our_own_engine(llm, model, tmp_path, lora):
    rollout, gaps = Rollout(llm), []

    def checked(prompts, trainer):
        result = rollout(prompts, trainer)
        keys = "prompt_ids", "completion_ids", "logprobs"
        for prompt, reply, logprobs in zip(*map(result.get, keys), strict=True):
            with torch.no_grad():
                logits = trainer.model(torch.tensor([prompt + reply])).logits[
                    0, len(prompt) - 1 : -1
                ]
            own = (logits / 0.9).log_softmax(-1)[range(len(reply)), reply]
            gaps.append((own - torch.tensor(logprobs)).abs().max().item())
        return result

    take_two_steps(model, tmp_path, lora, checked, chat=lora)
    assert (llm.weight_version, len(gaps)) == ("1", 8)
    assert max(gaps) < 1e-4


def test_lm_eval_scores_as_transformers(model):
    lm = evaluating.load("vllm", pretrained=model.folder, max_model_len=128, max_num_seqs=8)
    evaluating.assert_scores_as_transformers(lm, model.folder)
    lm.model.llm_engine.engine_core.shutdown()
