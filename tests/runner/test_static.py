"""With buckets, every step has a shape that warm-up has seen, and padding changes no result."""

import contextlib
import dataclasses
import functools
import logging
import random
from unittest import mock

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import ALL_RECIPES
from conformance_tests.kit.scripts.script import Seq
from fd_backends import EngineOptions, InvalidRequestError, SamplingParams, UnsupportedError
from fd_backends.contract import (
    Buckets,
    Capabilities,
    Feature,
    FreeMemory,
    ModelSpec,
    RunnerLimits,
    RunnerOptions,
)
from fd_backends.engine.speculation.costs import TrialSteps
from fd_backends.ops import NumpyOps, TorchOps
from fd_backends.runner import StaticRunner
from fd_backends.sampling import RowProcessor
from fd_backends.workbench.comparing import profile_ops
from fd_backends.workbench.steps import Workload
from tests.engine.speculation.drafting import EVERY_GUESS, dictate
from tests.engine.test_exactness import PARAMS, prompt_of
from tests.levels import CI, FULL_SUITES
from tests.runner.strict import BUCKETS, StrictOps, static_plugins
from tests.scripted import drain, joined


class Reversed(RowProcessor):
    def process(self, sequence, logits):
        return logits[::-1].copy()


EVERY_KIND = [
    *(one for one in PARAMS if not one.guided_decoding),
    SamplingParams(max_tokens=9, seed=8, logprobs=3, allowed_token_ids=[*range(50, 70)]),
    SamplingParams(
        max_tokens=6,
        seed=6,
        n=2,
        logprobs=5,
        repetition_penalty=1.5,
        logit_bias=dict.fromkeys(range(40, 80), 2),
        logits_processors=[Reversed()],
    ),
    SamplingParams(max_tokens=5, seed=7, top_k=4, return_sampling_mask=True),
]
GREEDY = SamplingParams(max_tokens=4, temperature=0, logprobs=1, ignore_eos=True)


@pytest.fixture
def make_static(make_llm, plugins):
    def make(*folder, buckets=BUCKETS, make_ops=StrictOps, **options):
        own = static_plugins(plugins, buckets, make_ops)
        small = {"block_size": 4, "num_blocks": 80}
        return make_llm(*folder, backend="static", plugins=own, **small | options)

    return make


def numbers(value):
    """Every number in a result, in order."""
    if isinstance(value, int | float):
        return [value]
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if dataclasses.is_dataclass(value):
        return numbers([getattr(value, field.name) for field in dataclasses.fields(value)])
    if hasattr(value, "__struct_fields__"):
        return numbers([getattr(value, name) for name in value.__struct_fields__])
    if hasattr(value, "items"):
        return numbers([*value.items()])
    return [] if value is None or isinstance(value, str) else [n for v in value for n in numbers(v)]


def assert_close(result, expected):
    assert not any(output.error for output in result.outputs)
    actual, wanted = (
        numbers([one.outputs, one.prompt_logprobs, one.prompt_entropy])
        for one in (result, expected)
    )
    assert actual == pytest.approx(wanted, abs=2e-4)


@pytest.mark.parametrize(
    ("name", "drafts", "options"),
    [
        ("llama", None, {}),
        ("llama", "1110", {"num_blocks": 30, "max_num_seqs": 3}),
        ("qwen3.5", "10", {"max_num_seqs": 5}),
        pytest.param("gemma4-moe", None, {"max_num_batched_tokens": 30}, marks=CI),
        pytest.param("qwen3.5-moe", None, {"async_scheduling": False}, marks=CI),
        pytest.param("llama", "itself", {"max_num_seqs": 4}, marks=CI),
        pytest.param("qwen3.5", None, {"make_ops": lambda: TorchOps("cpu", "float32")}, marks=CI),
        pytest.param("deepseek-v3", "110", {"max_num_seqs": 4}, marks=FULL_SUITES),
        pytest.param("gpt-oss", None, {"block_size": 16}, marks=FULL_SUITES),
        pytest.param("qwen2", None, {"max_num_seqs": 1}, marks=CI),
    ],
)
def test_any_schedule_meets_no_new_shape_and_gives_the_results_of_no_padding(
    make_llm, make_static, models, name, drafts, options
):
    folder, rng = models[ALL_RECIPES[name]].folder, random.Random(name + str(drafts))
    plain = make_llm(folder, backend="numpy", enable_prefix_caching=False, max_model_len=96)
    has_experts, added, early = plain.engine.expert_layers is not None, {}, []

    def params_of(request):
        return dataclasses.replace(EVERY_KIND[request[-1]], return_routed_experts=has_experts)

    alone = functools.cache(lambda one: plain.generate([prompt_of(one)], params_of(one))[0])
    if drafts:
        method = {"method": "draft_model", "model": folder} if drafts == "itself" else {}
        options = options | {"speculative_config": EVERY_GUESS | method}
    engine = (llm := make_static(folder, **options)).engine
    if drafts and drafts.isdigit():
        dictate(llm, lambda one: alone(added[one.request_id]).outputs[one.index].token_ids, drafts)
    for kind in rng.sample(2 * [*range(len(EVERY_KIND))], 2 * len(EVERY_KIND)):
        event = rng.randrange(2), rng.choice([1, 4, 15, 17, 33, 45]), rng.choice([0, 5]), kind
        request = engine.prepare(prompt_of(event), params_of(event))
        request.wait()
        engine.add(request)
        added[request.request_id] = event
        early += [delta for _ in range(rng.choice([0, 0, 1, 3, 12])) for delta in engine.step()]

    results, stats = drain(engine, early), engine.stats()
    assert results.keys() == added.keys() and stats.num_padding_rows > 50
    assert bool(stats.num_accepted_tokens) == bool(drafts)
    for id_, result in results.items():
        assert_close(result, alone(added[id_]))


@CI
@pytest.mark.usefixtures("patient_masks")
def test_a_grammar_masks_drafts_too(make_llm, make_static):
    guided = [one for one in PARAMS if one.guided_decoding]
    llm, prompts = make_static(speculative_config=EVERY_GUESS, max_num_seqs=3), ["a", "b c"]
    expected = make_llm(backend="numpy").generate(prompts, guided)
    for result, plain in zip(llm.generate(prompts, guided), expected, strict=True):
        assert_close(result, plain)
    assert llm.engine.stats().num_accepted_tokens


def test_programs_grow_with_the_sum_of_the_buckets(make_static):
    def programs(tokens, logits):
        buckets = Buckets(tokens=(2, 4, 8, 16)[-tokens:], logits=(1, 2, 4, 8)[-logits:])
        return len(make_static(buckets=buckets).engine.runner.ops.programs)

    least = programs(2, 2)
    assert programs(4, 4) - least == (programs(4, 2) - least) + (programs(2, 4) - least) > 0


def test_buckets_that_no_step_can_reach_are_not_compiled(make_static):
    ops = make_static(max_num_batched_tokens=10, max_model_len=20).engine.runner.ops
    ids = [args[2][0][0] for name, args in ops.programs if name.startswith("_pure_forward")]
    assert sorted(ids) == [(4,), (16,)]


def test_updates_and_sleep_compile_nothing(make_llm, make_static, models, model):
    llm, other = make_static(), models[model.recipe.retrained()].folder
    ops, [old] = llm.engine.runner.ops, llm.generate("a b", GREEDY)
    compiled, [new] = ops.num_compiled, make_llm(other, backend="numpy").generate("a b", GREEDY)
    llm.update_weights(other)
    assert_close(llm.generate("a b", GREEDY)[0], new)
    llm.sleep(level=1)
    llm.wake_up()
    assert_close(llm.generate("a b", GREEDY)[0], new)
    llm.sleep(level=2)
    llm.update_weights(model.folder)
    llm.wake_up()
    assert_close(llm.generate("a b", GREEDY)[0], old)
    assert ops.num_compiled == compiled and old.outputs != new.outputs


@CI
def test_an_adapter_compiles_nothing(make_static, model, tmp_path):
    from tests.engine.lora import test_lora as lora  # It imports PEFT.

    llm, adapted = make_static(), lora.trained(model)
    compiled = llm.engine.runner.ops.num_compiled
    adapted.save_pretrained(tmp_path)
    llm.update_weights(tmp_path)
    assert lora.scores(llm) == lora.expected(adapted)
    assert llm.engine.runner.ops.num_compiled == compiled


def test_a_changed_constant_is_compiled_again_with_a_warning(make_llm, make_static, models, caplog):
    recipe = ALL_RECIPES["gemma4"]
    llm, other = make_static(models[recipe].folder), models[recipe.retrained()].folder
    llm.engine.runner.ops.is_warm = False
    with caplog.at_level(logging.WARNING, "fd_backends"):
        llm.update_weights(other)
    assert "compiled again" in caplog.text
    [expected] = make_llm(other, backend="numpy").generate("a b", GREEDY)
    assert_close(llm.generate("a b", GREEDY)[0], expected)


@pytest.mark.parametrize(
    ("length", "params", "message"),
    [
        (97, {}, "96"),
        (3, {"logprobs": 6}, "logprobs.* 6 top tokens.*max_logprobs=5"),
        (3, {"prompt_logprobs": -1}, "prompt_logprobs.*max_logprobs=5"),
        (3, {"return_sampling_mask": True, "top_k": 6}, "max_logprobs=5; lower top_k"),
    ],
)
def test_a_request_that_no_bucket_holds_is_refused_and_harms_no_other(
    make_static, length, params, message
):
    llm = make_static()
    [expected], stream = llm.generate("a", GREEDY), llm.stream("a", GREEDY)
    first = next(stream)
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate([[5] * length], SamplingParams(**params))
    assert joined([first, *stream]).outputs == expected.outputs


def test_options_beyond_the_buckets_are_refused(make_static, model):
    with pytest.raises(UnsupportedError, match="limit max_num_batched_tokens=48"):
        make_static(max_num_batched_tokens=49)
    runner = StaticRunner(StrictOps(), RunnerOptions(dtype="float32"), BUCKETS)
    with pytest.raises(UnsupportedError, match=r"holds 48.*same buckets in its Capabilities"):
        runner.load_model(ModelSpec(folder=model.folder, config=model.recipe.config))


@pytest.mark.parametrize(
    ("lengths", "most", "rows", "padding"),
    [
        ([66], 128, 64 + 4, 2),
        ([22, 22, 22], 128, 64 + 4, 2),
        ([20], 128, 64, 44),
        ([100], 128, 128, 28),
        ([80, 80], 80, 64 + 64 + 64, 32),
    ],
)
def test_a_prefill_is_cut_to_fill_a_bucket_where_that_pays(
    make_static, lengths, most, rows, padding
):
    buckets = Buckets(tokens=(4, 64, 128), logits=(4,))
    llm = make_static(buckets=buckets, max_num_batched_tokens=most)
    prompts = [Seq(str(number), length).tokens[:length] for number, length in enumerate(lengths)]
    llm.generate(prompts, SamplingParams(max_tokens=1))
    stats = llm.engine.stats()
    assert (stats.num_step_rows, stats.num_padding_rows) == (rows, padding)


def test_drafts_take_the_place_of_padding_and_open_no_dearer_bucket(make_static, monkeypatch):
    monkeypatch.setattr(TrialSteps, "_time", lambda trials, rows, _: 1 if rows <= 4 else 1.4)
    params = SamplingParams(max_tokens=21, seed=1, ignore_eos=True)
    reply = make_static().generate([[5] * 4], params)[0].outputs[0].token_ids
    config = {"method": "ngram", "num_speculative_tokens": 7}
    llm = make_static(speculative_config=config, max_num_seqs=1, async_scheduling=False)
    dictate(llm, lambda one: reply).generate([[5] * 4], params)
    stats = llm.engine.stats()
    assert (stats.num_accepted_tokens, stats.num_step_rows, stats.num_padding_rows) == (15, 24, 0)


def test_warm_up_reports_its_progress(make_static, monkeypatch):
    seen = []
    bar = contextlib.nullcontext(lambda *counts: seen.append(counts))
    monkeypatch.setattr("fd_backends.runner.static.loading_progress", lambda description: bar)
    make_static()
    assert seen == [
        (done, 10) for done in range(10)
    ]  # 2 to sample, 2 to score, 3 x 2 for the model


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows read uncleared slots.
def test_the_workbench_times_the_ops_inside_compiled_functions(plugins, model):
    class Hiding(NumpyOps):
        def compile(self, function):
            raise AssertionError("a compiled function would hide its ops")

    own, options = static_plugins(plugins, BUCKETS, Hiding), EngineOptions(backend="static")
    workload = Workload(sequences=3, context=20, prefill=12)
    profile, _ = profile_ops(str(model.folder), options, workload, 1, plugins=own)
    shapes = {timing.label: timing.shape for timing in profile.steps[-1].ops}
    assert shapes["linear (qkv)"].startswith("16 x")


def test_the_largest_step_is_measured_within_the_buckets(make_static):
    class Measuring(StrictOps):
        def peak_memory(self, run):
            run()
            return 12345

    buckets = dataclasses.replace(BUCKETS, context=(24,))  # Shorter than a step, and the model.
    runner = make_static(buckets=buckets, make_ops=Measuring).engine.runner
    assert runner.free_memory().used_bytes == runner.weight_bytes + 12345


@pytest.mark.parametrize("on_host", [False, True])
def test_the_caches_size_does_not_follow_small_changes_in_free_memory(make_static, models, on_host):
    def sizes(free):
        class Roomy(StrictOps):
            def free_memory(self):
                return FreeMemory(num_bytes=free, shared_with_host=on_host)

        llm = make_static(models[ALL_RECIPES["qwen3.5"]].folder, make_ops=Roomy, num_blocks=None)
        return llm.engine._started.cache.size

    with mock.patch("fd_backends.runner.shared.working_bytes", return_value=0):
        size = sizes(23 << 20)
        assert sizes((23 << 20) + 200_000) == size != sizes(92 << 20)
    assert size.max_positions(96) >= 95


def test_a_model_that_is_shorter_than_its_config_says_keeps_its_own_limit(make_static):
    factors = dict.fromkeys(["short_factor", "long_factor"], [1.0] * 8)
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64, **factors}
    overrides = {"rope_parameters": rope | {"rope_theta": 1e4}, "head_dim": 16}
    llm = make_static(hf_overrides=overrides, load_format="dummy")
    assert llm.engine.options.max_model_len == 64


def test_buckets_lower_a_backends_limits():
    declare = functools.partial(Capabilities, interface_version=1, dtypes=("float32",))
    limits = declare(buckets=BUCKETS, limits=RunnerLimits(max_num_seqs=4, max_model_len=99)).limits
    assert limits == RunnerLimits(
        max_num_batched_tokens=48, max_num_seqs=4, max_model_len=96, max_logprobs=5
    )
    with pytest.raises(ValueError, match=r"leave Feature\.GRAPHS out"):
        declare(buckets=BUCKETS, features=frozenset({Feature.GRAPHS}))


@pytest.mark.parametrize(
    "bad", [{"tokens": ()}, {"logits": (4, 4)}, {"context": (0, 8)}, {"tokens": [8]}, {"edits": 0}]
)
def test_malformed_buckets_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=rf"Buckets\.{min(bad)} must be"):
        dataclasses.replace(BUCKETS, **bad)
