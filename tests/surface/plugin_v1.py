"""A vendor's plugin for interface version 1. Never edit it: every release must run it as it is.

Its runner and ops have only the methods that version 1 requires, and drop every field that version
1 did not have. So it fails if the core comes to rely on something that a backend has not declared.
"""

import dataclasses

from fd_backends.contract import Backend, Capabilities, ModelRunner, Ops, Probe, hookimpl
from fd_backends.sampling import Edits, Observer, Processor, RowProcessor

FIELDS = {
    "AttentionOptions": "num_heads num_kv_heads head_dim scale sliding_window",
    "BatchLayout": "positions slot_mapping query_starts seq_lens block_tables",
    "CacheShape": "block_size num_kv_heads head_dim",
    "DrawSettings": "vocab_limit temperatures min_p top_k top_p uniforms",
    "HeadNorm": "query key eps",
    "LogitEdits": "replacements penalties bias masks",
    "LogprobQuery": "temperatures normalize top_k entropy",
    "ModelSpec": "folder config load_format max_model_len block_size max_num_batched_tokens "
    "max_num_seqs",
    "Penalties": "history repetition presence frequency",
    "Replacements": "rows logits",
    "RopeOptions": "num_heads num_kv_heads head_dim interleaved norm",
    "SamplingPlan": "draw edits raw_query processed_query",
    "ScoreSpan": "first_row targets query",
    "SparseRows": "offsets ids values",
    "StepBatch": "token_ids layout sample_rows score_spans",
    "TokenMasks": "rows words",
    "WeightSource": "name role shape format chunks bias",
}


def known(value):
    if type(value) is tuple:
        return tuple(map(known, value))
    if not dataclasses.is_dataclass(value) or type(value).__name__ not in FIELDS:
        return value
    names = FIELDS[type(value).__name__].split()
    return type(value)(**{name: known(getattr(value, name)) for name in names})


class OwnOps(Ops):
    def __init__(self):
        from fd_backends.ops import NumpyOps

        self.chip = NumpyOps()

    def upload(self, arrays):
        return self.chip.upload(arrays)

    def download(self, tensors):
        return self.chip.download(tensors)

    def load_weight(self, source):
        return self.chip.load_weight(known(source))

    def cache_block_bytes(self, shape):
        return self.chip.cache_block_bytes(known(shape))

    def allocate_cache(self, shape, num_blocks):
        return self.chip.allocate_cache(known(shape), num_blocks)

    def free_memory(self):
        return self.chip.free_memory()

    def take_rows(self, x, rows):
        return self.chip.take_rows(x, rows)

    def carry_tokens(self, ids, rows, drawn, sources):
        return self.chip.carry_tokens(ids, rows, drawn, sources)

    def embed(self, ids, weight):
        return self.chip.embed(ids, weight)

    def linear(self, x, weight):
        return self.chip.linear(x, weight)

    def add_rms_norm(self, x, residual, weight, eps):
        return self.chip.add_rms_norm(x, residual, weight, eps)

    def gated_silu(self, gate_up):
        return self.chip.gated_silu(gate_up)

    def rope_angles(self, positions, frequencies, scale):
        return self.chip.rope_angles(positions, frequencies, scale)

    def rope(self, qkv, angles, options):
        return self.chip.rope(qkv, angles, known(options))

    def attention(self, qkv, cache, plan, options):
        return self.chip.attention(qkv, cache, known(plan), known(options))

    def edit_logits(self, logits, edits):
        return self.chip.edit_logits(logits, known(edits))

    def draw(self, logits, settings, keep_processed):
        return self.chip.draw(logits, known(settings), keep_processed)

    def logprobs(self, logits, ids, query):
        return self.chip.logprobs(logits, ids, known(query))


class OwnRunner(ModelRunner):
    architectures = tuple(
        f"{family}ForCausalLM"
        for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Ernie4_5", "Glm", "Glm4")
    )

    def __init__(self, options):
        from fd_backends.runner import OpsRunner

        self.inner = OpsRunner(OwnOps(), options)

    def load_model(self, spec):
        return self.inner.load_model(known(spec))

    def free_memory(self):
        return self.inner.free_memory()

    def allocate_cache(self, num_blocks):
        self.inner.allocate_cache(num_blocks)

    def forward(self, batch):
        return self.inner.forward(known(batch))

    def read_logits(self, step, edits, rows):
        return self.inner.read_logits(step, known(edits), rows)

    def sample(self, step, plan):
        self.inner.sample(step, known(plan))

    def collect(self, step):
        return self.inner.collect(step)

    def close(self):
        self.inner.close()


class OwnBackend(Backend):
    name = "v1"
    capabilities = Capabilities(interface_version=1, dtypes=("float32",))

    def probe(self):
        return Probe(devices=("CPU",))

    def create_runner(self, options):
        return OwnRunner(options)


class TorchBackend(OwnBackend):
    name = "v1-torch"

    def create_runner(self, options):
        import torch

        from fd_backends.ops import TorchOps
        from fd_backends.runner import OpsRunner

        class Subclass(TorchOps):
            def linear(self, x, weight):
                assert (x.device, x.dtype) == (self.device, self.dtype)
                return torch.nn.functional.linear(x, weight.values, weight.bias)

        return OpsRunner(Subclass("cpu", options.dtype), options)


class Only(Processor):
    def __init__(self, ids):
        self.ids = ids

    def edits(self, sequence):
        return Edits(allow=self.ids)


class Negated(RowProcessor):
    def process(self, sequence, logits):
        return -logits


class Seen(Observer):
    name = "v1_seen"

    def start(self, sequence):
        sequence.state["ids"] = []

    def observe(self, sequence, token):
        sequence.state["ids"].append(token.token_id)

    def result(self, sequence):
        return sequence.state["ids"]


@hookimpl
def fd_backends_get_backends():
    return [OwnBackend(), TorchBackend()]


@hookimpl
def fd_backends_get_sampling_hooks():
    return {"v1_only": Only, "v1_negated": Negated, "v1_seen": Seen}
