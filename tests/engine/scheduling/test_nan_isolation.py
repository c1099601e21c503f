"""A request that overflows to NaN spoils no other through the prefix cache."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import POISON, RECIPES
from fd_backends import SamplingParams
from fd_backends.sampling import RowProcessor
from tests.scripted import drain

SHARED = [*range(1, 33)]  # On `cpu`, the last of these blocks ends inside a tile of rows.
BAD, HEALTHY = SHARED + [POISON] * 40, [*SHARED, 7]


class Counts(RowProcessor):
    calls = 0

    def process(self, sequence, logits):
        self.calls += 1
        return logits


@pytest.fixture(params=[("cpu", False), ("cpu", True), ("numpy", False)], ids=str)
def start(request, make_llm, models):
    backend, overlaps = request.param
    folder = models[RECIPES["llama"].with_poison()].folder
    return lambda **options: make_llm(folder, backend=backend, async_scheduling=overlaps, **options)


def same(result, expected):
    [output], [wanted] = result.outputs, expected.outputs
    assert (output.finish_reason, output.token_ids) == ("length", wanted.token_ids)
    for entry, other, id_ in zip(
        result.prompt_logprobs[1:], expected.prompt_logprobs[1:], HEALTHY[1:], strict=True
    ):
        np.testing.assert_allclose(entry[id_].logprob, other[id_].logprob, atol=1e-4)


def params(**more):
    return SamplingParams(max_tokens=6, seed=1, ignore_eos=True, prompt_logprobs=0, **more)


def test_blocks_that_a_failed_sequence_wrote_leave_the_cache(start):
    llm = start(max_num_batched_tokens=32)
    llm.generate([SHARED[:17]], params())
    [bad] = llm.generate([BAD], SamplingParams())
    [healthy] = llm.generate([HEALTHY], SamplingParams(max_tokens=1))
    assert bad.outputs[0].error_code == "logits_not_finite"
    assert (healthy.outputs[0].finish_reason, healthy.num_cached_tokens) == ("length", 16)


@pytest.mark.parametrize("scored", [False, True])
def test_a_sequence_that_took_spoiled_blocks_is_computed_again(start, scored):
    [expected] = start().generate([HEALTHY], params())
    engine, hook = start(max_num_batched_tokens=46).engine, Counts()
    engine.add(engine.prepare(BAD, SamplingParams(), request_id="bad"))
    while not engine._scheduler.cache.pool._by_hash:
        engine.step()
    engine.abort("bad")  # It ends before anyone has seen its NaN.
    drain(engine)
    own = params(logits_processors=[hook])
    if not scored:
        own = SamplingParams(max_tokens=6, seed=1, ignore_eos=True, logits_processors=[hook])
    engine.add(engine.prepare(HEALTHY, own, request_id="healthy"))
    result = drain(engine)["healthy"]
    assert (result.outputs[0].token_ids, hook.calls) == (expected.outputs[0].token_ids, 6)
    assert result.num_cached_tokens == 0
    engine.add(engine.prepare(HEALTHY, params(), request_id="later"))
    later = drain(engine)["later"]
    same(later, expected)
    assert engine.stats().num_free_blocks == engine.stats().num_blocks


@pytest.mark.parametrize("rows", [16, 48, 256])
def test_healthy_requests_beside_a_bad_one_get_their_own_results(start, rows):
    [expected] = start().generate([HEALTHY], params())
    llm = start(max_num_batched_tokens=rows)
    bad, *healthy = llm.generate([BAD, HEALTHY, HEALTHY], [SamplingParams(n=2), params(), params()])
    assert [output.error_code for output in bad.outputs] == ["logits_not_finite"] * 2
    for result in healthy:
        same(result, expected)
