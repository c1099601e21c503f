"""Runs steps of a model with recurrent layers on some ops, without an engine."""

import numpy as np

from conformance_tests.kit.scripts.script import Blocks, ints
from conformance_tests.kit.scripts.state_slots import StateBook, slots_needed
from fd_backends.contract import LogitEdits, ModelSpec, RunnerOptions, StepBatch
from fd_backends.runner import OpsRunner


class Player:
    """A loaded runner with room for a script, every row of which is sampled."""

    def __init__(self, ops, model, script, dtype="float32", block_size=16, **options):
        self.runner, self._script = OpsRunner(ops, RunnerOptions(dtype=dtype, **options)), script
        seqs = max(map(len, script))
        bounds = {"max_model_len": 1024, "max_num_seqs": seqs, "max_draft_rows": 4}
        self.runner.load_model(
            ModelSpec(folder=model.folder, config=model.config, block_size=block_size, **bounds)
        )
        self.runner.allocate_cache(128)
        self.runner.allocate_states(slots := slots_needed(script))
        self._blocks, self._book = Blocks(block_size, 128), StateBook(script, slots)

    def step(self, parts):
        """Run the script's next step, and return its logits."""
        ids = ints([token for part in parts for token in part.seq.tokens[part.start : part.end]])
        rows, layout = ints(range(len(ids))), self._blocks.layout(parts)
        handle = self.runner.forward(
            StepBatch(
                token_ids=ids, layout=layout, sample_rows=rows, states=self._book.slots(parts)
            )
        )
        logits = self.runner.read_logits(handle, LogitEdits(), rows)
        self.runner.collect(handle)
        return logits

    def logits(self):
        """Run the whole script, and return each sequence's logits by position."""
        found = {}
        for parts in self._script:
            rows = iter(self.step(parts))
            for part in parts:
                own = found.setdefault(part.seq, {})
                own |= {position: next(rows) for position in range(part.start, part.end)}
        return {seq: np.stack([own[n] for n in sorted(own)]) for seq, own in found.items()}


def assert_logits_are_right(found, model):
    for seq, logits in found.items():
        np.testing.assert_allclose(logits, model.logits(seq.tokens[: len(logits)]), atol=2e-4)
