"""Runs one sequence of a model with recurrent layers through a runner, without an engine."""

import numpy as np

from fd_backends.contract import (
    BatchLayout,
    LogitEdits,
    ModelSpec,
    RunnerOptions,
    StateSlots,
    StepBatch,
)
from fd_backends.runner import OpsRunner

TOKENS = np.random.default_rng(0).integers(0, 300, 400).tolist()


def ints(values):
    return np.array(values, np.int32)


def logits_in_steps(ops, model, sizes, dtype="float32", **spec):
    """Return the logits of the first `TOKENS`, fed in steps of these sizes, and the runner."""
    runner, logits, start = OpsRunner(ops, RunnerOptions(dtype=dtype)), [], 0
    spec = {"max_model_len": 512, "max_num_seqs": 4, "max_draft_rows": 4} | spec
    runner.load_model(ModelSpec(folder=model.folder, config=model.config, **spec))
    runner.allocate_cache(32)
    runner.allocate_states(2)
    for size in sizes:
        positions, rows = ints(range(start, start + size)), ints(range(size))
        layout = BatchLayout(
            positions=positions,
            slot_mapping=positions,
            query_starts=ints([0, size]),
            seq_lens=ints([start + size]),
            block_tables=ints([range(32)]),
        )
        states = StateSlots(read=ints([1 if start else -1]), write=ints([-1] * (size - 1) + [1]))
        ids = ints(TOKENS[start : start + size])
        step = runner.forward(
            StepBatch(token_ids=ids, layout=layout, sample_rows=rows, states=states)
        )
        logits.append(runner.read_logits(step, LogitEdits(), rows))
        runner.collect(step)
        start += size
    return np.concatenate(logits), runner
