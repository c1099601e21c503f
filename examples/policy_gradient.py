"""Trains a tiny model in torch to count, with rollouts from the engine and no download.

Each step samples groups of replies, takes a policy-gradient step, and hands the new weights over.
The last column is how far the importance ratio, the trainer's probability of a sampled token over
the engine's, strays from 1.
"""

import sys
import tempfile
from typing import Any

import torch
import transformers

from fd_backends import LLM, SamplingParams

NUMBERS, GROUP, LENGTH, TEMPERATURE, STEPS = 8, 16, 8, 0.9, 20


def new_policy() -> Any:
    """Make a tiny Llama with random weights, whose tokens are the numbers."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=NUMBERS,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def roll_out(llm: LLM) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample a group of replies to each number.

    Returns their tokens, with the prompt's, and the replies' logprobs.
    """
    params = SamplingParams(
        n=GROUP,
        max_tokens=LENGTH,
        temperature=TEMPERATURE,
        logprobs=0,
        logprobs_mode="temperature_logprobs",  # What a trainer computes.
    )
    tokens, logprobs = [], []
    for result in llm.generate([[number] for number in range(NUMBERS)], params, use_tqdm=False):
        for reply in result.outputs:
            entries = zip(reply.token_ids, reply.logprobs or [], strict=True)
            tokens.append(result.prompt_token_ids + reply.token_ids)
            logprobs.append([entry[token].logprob for token, entry in entries])
    return torch.tensor(tokens), torch.tensor(logprobs)


def train(llm: LLM, policy: Any) -> None:
    """Alternate between sampling in the engine and a gradient step, printing the rewards."""
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
    print("version  reward  |ratio - 1|")
    for _ in range(STEPS):
        tokens, sampled = roll_out(llm)
        llm.sleep(level=2)  # On a shared device, the trainer now has all of its memory.

        rewards = (tokens[:, 1:] == (tokens[:, :-1] + 1) % NUMBERS).float().mean(1)
        groups = rewards.view(NUMBERS, GROUP)
        advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)
        logprobs = (policy(tokens[:, :-1]).logits / TEMPERATURE).log_softmax(2)
        ratios = (logprobs.gather(2, tokens[:, 1:, None])[..., 0] - sampled).exp()
        optimizer.zero_grad()
        (-ratios * advantages).mean().backward()
        optimizer.step()
        print(f"{llm.weight_version:>7}  {rewards.mean():6.3f}  {(ratios - 1).abs().max():.1e}")

        llm.update_weights(policy.state_dict())
        llm.wake_up()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        (model := new_policy()).save_pretrained(folder)
        backend = sys.argv[1] if len(sys.argv) > 1 else "auto"
        with LLM(folder, backend=backend, dtype="float32", seed=0) as engine:
            train(engine, model)
