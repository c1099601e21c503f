"""A transformers model runs each step as one flat sequence, with attention over a paged cache."""

import copy
import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil
import torch
import transformers

from fd_backends import contract
from fd_backends_transformers import sampler


def paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: None,
    *,
    pages: torch.Tensor,
    layout: contract.BatchLayout,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Write a step's keys and values into the paged cache, and attend over it.

    Inputs are [1, heads, rows, dim]. A layer's pages are [blocks, slots, 2, heads, dim].
    """
    cache, written = pages[module.layer_idx], layout.slot_mapping >= 0
    fresh = torch.stack([key[0], value[0]]).permute(2, 0, 1, 3)
    cache.flatten(0, 1)[layout.slot_mapping[written]] = fresh[torch.tensor(written)]
    outputs = []
    for table, length, (first, end) in zip(
        layout.block_tables, layout.seq_lens, itertools.pairwise(layout.query_starts), strict=True
    ):
        keys, values = cache[table].flatten(0, 1)[:length].permute(1, 2, 0, 3)
        back = torch.tensor(layout.positions[first:end, None] - np.arange(length))
        visible = (back >= 0) & (back < (sliding_window or length))
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(
                query[0, :, first:end], keys, values, visible, scale=scaling, enable_gqa=True
            )
        )
    return torch.cat(outputs, dim=1).transpose(0, 1)[None], None


transformers.AttentionInterface.register("fd_backends_example", paged_attention)


@dataclass
class Step:
    """The handle of a step in flight: its logits, and its results so far."""

    logits: contract.Floats
    result: contract.StepResult


class TransformersRunner(contract.ModelRunner[Step]):
    """Runs the engine's steps on a transformers model."""

    architectures = (
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
    )

    def load_model(self, spec: contract.ModelSpec) -> contract.ModelInfo:
        kind = getattr(transformers, spec.config["architectures"][0])
        config = kind.config_class.from_dict(copy.deepcopy(dict(spec.config)))
        if (spec.max_model_len or 0) > config.max_position_embeddings:
            raise contract.ConfigError(
                f"max_model_len exceeds the model's {config.max_position_embeddings}"
            )
        if spec.load_format == "dummy":
            with torch.random.fork_rng():
                torch.manual_seed(0)
                self.model = kind(config).float().eval()
        else:
            self.model, faults = kind.from_pretrained(
                spec.folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
            if any(faults.values()):
                raise contract.ModelError(f"the weights do not fit the model: {faults}")
        self.model.set_attn_implementation("fd_backends_example")
        head_dim = self.model.model.layers[0].self_attn.head_dim
        self.block_shape = (spec.block_size, 2, config.num_key_value_heads, head_dim)
        return contract.ModelInfo(
            vocab_size=config.vocab_size,
            max_model_len=spec.max_model_len or config.max_position_embeddings,
            block_bytes=4 * config.num_hidden_layers * int(np.prod(self.block_shape)),
        )

    def free_memory(self) -> contract.FreeMemory:
        return contract.FreeMemory(
            num_bytes=psutil.virtual_memory().available, shared_with_host=True
        )

    def allocate_cache(self, num_blocks: int) -> None:
        self.pages = torch.empty(self.model.config.num_hidden_layers, num_blocks, *self.block_shape)

    @torch.no_grad()
    def forward(self, batch: contract.StepBatch) -> Step:
        ids, positions = (
            torch.tensor(array[None]).long() for array in (batch.token_ids, batch.layout.positions)
        )
        [hidden] = self.model.model(
            ids, position_ids=positions, use_cache=False, pages=self.pages, layout=batch.layout
        ).last_hidden_state
        spans, head = [], self.model.lm_head.weight.numpy(force=True).T
        for span in batch.score_spans:
            slices = hidden[span.first_row :][: len(span.targets)].split(32)
            rows = (row for part in slices for row in part.numpy() @ head)
            spans.append(sampler.score(rows, span.targets, span.query))
        logits = self.model.lm_head(hidden[batch.sample_rows]).numpy()
        return Step(
            logits, contract.StepResult(token_ids=np.empty(0, np.int32), span_scores=tuple(spans))
        )

    def read_logits(
        self, step: Step, edits: contract.LogitEdits, rows: contract.Ints
    ) -> contract.Floats:
        return sampler.edit(step.logits, edits)[rows]

    def sample(self, step: Step, plan: contract.SamplingPlan) -> None:
        logits = sampler.edit(step.logits, plan.edits or contract.LogitEdits())
        ids = np.array([sampler.draw(row, plan.draw, r) for r, row in enumerate(logits)], np.int32)
        raw, processed = plan.raw_query, plan.processed_query
        step.result = replace(
            step.result,
            token_ids=ids,
            raw_scores=sampler.score(step.logits, ids, raw) if raw else None,
            processed_scores=sampler.score(logits, ids, processed) if processed else None,
        )

    def collect(self, step: Step) -> contract.StepResult:
        return step.result

    def close(self) -> None:
        vars(self).clear()
