"""Bucketing, padding and static buffers, with the emulation's recording in place of capture."""

import dataclasses
import functools

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.script import Blocks, Seq, ints
from fd_backends.contract import CarriedTokens, ModelSpec, RunnerOptions, SamplingPlan, StepBatch
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner
from fd_backends.runner.decode_graphs import buckets
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps

THIN = RECIPES["llama"].but("thin", num_hidden_layers=1, num_key_value_heads=1)


class Watched(Interpreter):
    def __init__(self):
        super().__init__()
        self.captured, self.replayed, self.copies, self.ran = [], [], [], []

    def launch(self, kernel, grid, *args, **options):
        super().launch(kernel, grid, *args, **options)
        note = functools.partial(self.ran.append, kernel.__name__)
        self._recording.calls.append(note) if self._recording else note()

    def upload(self, arrays, into=None):
        self.copies.append(tensors := super().upload(arrays, into))
        return tensors

    def capture(self, run):
        replay = super().capture(run)
        self.captured.append(rows := len(self.copies[-1][0]))
        return lambda: self.replayed.append(rows) or replay()


class Rig:
    def __init__(self, models, ops, length=48, recipe=THIN, **options):
        model = models[recipe]
        self.runner, self.blocks = (
            OpsRunner(ops, RunnerOptions(dtype="float32", **options)),
            Blocks(16, 24, (), length),
        )
        spec = ModelSpec(
            folder=model.folder, config=model.config, max_num_seqs=5, max_model_len=length
        )
        self.runner.load_model(spec)
        self.runner.allocate_cache(24)

    def batch(self, parts, verifies=False):
        layout = self.blocks.layout(parts)
        tokens = [token for part in parts for token in part.seq.tokens[part.start : part.end]]
        rows = ints(range(len(tokens))) if verifies else layout.query_starts[1:] - 1
        return StepBatch(token_ids=ints(tokens), layout=layout, sample_rows=rows)

    def step(self, parts, verifies=False):
        """The logprobs of each sequence's top five tokens."""
        batch = self.batch(parts, verifies)
        handle, rows = self.runner.forward(batch), len(batch.sample_rows)
        plan = SamplingPlan(
            draw=plans.draw_settings(rows, 331), raw_query=plans.query(rows, top_k=5)
        )
        self.runner.sample(handle, plan)
        result = self.runner.collect(handle)
        self.routed = result.routed_experts
        return result.raw_scores.top_logprobs


@pytest.fixture
def device():
    return Watched()


@pytest.fixture
def rig(models, device):
    return Rig(models, TritonOps(device, "float32"))


@pytest.mark.parametrize(
    ("most", "expected"),
    [(1, [1]), (3, [1, 2, 3]), (8, [1, 2, 4, 8]), (20, [1, 2, 4, 8, 16, 20])],
)
def test_buckets_end_at_the_largest_batch(most, expected):
    assert buckets(most) == expected


def test_padding_is_under_eight_rows_or_a_quarter():
    sizes = np.array(buckets(512))
    rows = np.arange(1, 513)
    padding = sizes[np.searchsorted(sizes, rows)] - rows
    assert (padding < np.maximum(8, rows / 4)).all()
    assert len(sizes) <= 32


def test_replays_follow_new_tokens_lengths_and_tables(models, rig, device):
    """The second step of four rows has wider tables, and other sequences in other rows."""
    a, b, c, d = (Seq(name, 40) for name in "ABCD")
    script = [
        [a[:15], b[:2], c[:3]],
        [a[15], b[2], c[3]],
        [d[:33]],
        [c[4], d[33], b[3], a[16]],
        [d[34]],
        [b[4], a[17], c[5]],
    ]
    reference = Rig(models, NumpyOps())
    for parts in script:
        np.testing.assert_allclose(rig.step(parts), reference.step(parts), atol=2e-5)
    assert (device.captured, device.replayed) == ([4, 1], [4, 4, 1, 4])


def test_steps_that_verify_drafts_replay_the_graphs_of_decode(models, rig, device):
    """The first draft crosses into a new block, and its last two rows are then rejected."""
    a, b, reference = Seq("A", 20), Seq("B", 8), Rig(models, NumpyOps())
    script = [[a[:14], b[:3]], [a[14:18], b[3]], [b[4:6], a[16:18]], [a[18], b[6]]]
    for number, parts in enumerate(script):
        actual, expected = (one.step(parts, verifies=number > 0) for one in (rig, reference))
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert device.replayed == [5, 4, 2]


def test_warm_up_captures_each_bucket_and_padding_writes_no_slot(rig, device):
    [cache] = rig.runner._caches
    cache.fill_(np.nan)
    rig.runner.warm_up()
    assert device.captured == [5, 4, 2, 1]
    assert cache.isnan().all()
    assert np.isfinite(rig.step([Seq(name, 1)[0] for name in "ABC"])).all()
    assert int(cache.isfinite().any(3).any(1).sum()) == 3
    assert device.captured == [5, 4, 2, 1]


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_parts_are_merged_only_in_steps_that_cut_a_row(models, device, eager):
    """A row is cut from its 129th key on. One batch size serves both kinds of step, in turns."""
    rig = Rig(models, TritonOps(device, "float32"), length=160, enforce_eager=eager)
    reference, long, short = Rig(models, NumpyOps(), length=160), Seq("A", 131), Seq("B", 2)
    merges = []
    for part in (long[:127], long[127], long[128], short[0], long[129]):
        device.ran.clear()
        np.testing.assert_allclose(rig.step([part]), reference.step([part]), atol=2e-5)
        merges.append(device.ran.count("merge_parts"))
    # The first replay of a graph follows an eager pass, with which it is compared.
    assert merges == [0, 0, 1 if eager else 2, 0, 1]
    assert device.captured == ([] if eager else [1, 1])


@pytest.mark.parametrize("prompt_rows", [1, 3], ids=["decode", "prefill"])
def test_a_forward_pass_makes_one_copy(rig, device, prompt_rows):
    a, b = Seq("A", 4), Seq("B", 4)
    rig.step([a[0]])
    batch = rig.batch([b[:prompt_rows], a[1]])
    carried = CarriedTokens(rows=ints([prompt_rows]), sources=ints([0]))
    device.copies.clear()
    rig.runner.forward(dataclasses.replace(batch, carried=carried))
    assert len(device.copies) == 1


def test_enforce_eager_captures_nothing(models, device):
    rig = Rig(models, TritonOps(device, "float32"), enforce_eager=True)
    rig.runner.warm_up()
    rig.step([Seq("A", 1)[0]])
    assert device.captured == []


def test_the_fullest_step_fits_the_static_buffer(rig, device):
    full = np.full(5, 47, np.int32)
    batch = rig.batch([Seq(name, 48)[47] for name in "ABCDE"])
    rig.step([Seq(name, 1)[0] for name in "FGHIJ"])
    links = CarriedTokens(rows=np.arange(5, dtype=np.int32), sources=full * 0)
    rig.runner.forward(dataclasses.replace(batch, carried=links))
    positions, *_, tables, _, _, _, sources = device.copies[-1]
    assert (positions.tolist(), sources.tolist()) == (full.tolist(), [0] * 5)
    assert tables.tolist() == batch.layout.block_tables.tolist()


def test_one_graph_serves_any_routing_and_reports_it(models, device):
    recipe = MOE_RECIPES["qwen3-moe"].with_one_sparse_layer().but("thin", num_key_value_heads=1)
    rigs = [Rig(models, ops, recipe=recipe) for ops in (TritonOps(device, "float32"), NumpyOps())]
    seqs, routings = [Seq(name, 3) for name in "ABC"], set()
    for position in range(3):
        actual, expected = (rig.step([seq[position] for seq in seqs]) for rig in rigs)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        assert rigs[0].routed.tolist() == rigs[1].routed.tolist()
        routings.add(rigs[0].routed.tobytes())
    assert (device.captured, device.replayed, len(routings)) == ([4], [4] * 3, 3)


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_routing_is_reported_on_both_sides_of_the_first_cut_row(models, device, warm):
    """From a row's 129th key on, another graph runs, and writes other tensors of expert ids."""
    recipe = MOE_RECIPES["qwen3-moe"].with_one_sparse_layer().but("thin", num_key_value_heads=1)
    rig, reference = (
        Rig(models, ops, length=160, recipe=recipe)
        for ops in (TritonOps(device, "float32"), NumpyOps())
    )
    if warm:
        rig.runner._graphs._buckets = [1]  # The interpreter is slow.
        rig.runner.warm_up()
        assert device.captured == [1, 1]
    long, short = Seq("A", 131), Seq("B", 2)
    for part in (long[:127], long[127], long[128], short[0], long[129]):
        rig.step([part])
        reference.step([part])
        assert rig.routed.tolist() == reference.routed.tolist()
    assert device.captured == [1, 1]
