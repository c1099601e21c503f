"""The limits that a backend states: the engine keeps within them, and the suite goes up to them."""

import pytest

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.reports.markdown import to_markdown
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import InvalidRequestError, ModelError, SamplingParams, UnsupportedError
from fd_backends.contract import RunnerLimits
from fd_backends.plugins import Plugins
from tests.conformance.test_conformance_runs import assert_passed
from tests.kernels.limited_vendor import Limited
from tests.levels import FULL_FAULTS, FULL_SUITES

FITTING = RECIPES["llama"].with_heads(4, 2, 64)


@pytest.fixture
def limited(make_llm, models):
    plugins = Plugins(backends={"limited": Limited("limited", 1536)})
    return lambda recipe=FITTING, **options: make_llm(
        models[recipe].folder, backend="limited", plugins=plugins, **options
    )


def test_defaults_are_cut_to_the_limits_and_results_do_not_change(
    limited, make_llm, models, caplog
):
    llm = limited()
    options = llm.engine.options
    assert (options.max_model_len, options.max_num_batched_tokens) == (1536, 192)
    assert (options.max_num_seqs, options.num_blocks) == (8, 6144 // 16)
    assert "the model has 2048 positions" in caplog.text and "max_model_len=1536" in caplog.text

    prompts = [[7] * 1530, *([number] * 30 for number in range(11))]
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    expected = make_llm(models[FITTING].folder).generate(prompts, params)
    tokens = [result.outputs[0].token_ids for result in llm.generate(prompts, params)]
    assert tokens[0] == expected[0].outputs[0].token_ids[:6]
    assert tokens[1:] == [result.outputs[0].token_ids for result in expected[1:]]
    with pytest.raises(InvalidRequestError, match="1536"):
        llm.generate([[7] * 1537])


def test_a_context_that_rope_scaling_stretches_is_cut_too(limited):
    recipe = RECIPES["qwen3"].with_heads(4, 2, 64).but("short", max_position_embeddings=64)
    assert limited(recipe).engine.options.max_model_len == 1536


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 1537}, "states the limit max_model_len=1536"),
        ({"max_num_batched_tokens": 193}, "states the limit max_num_batched_tokens=192"),
        ({"max_num_seqs": 9}, "states the limit max_num_seqs=8"),
        ({"num_blocks": 385}, "states the limit max_cache_slots=6144"),
    ],
)
def test_an_option_beyond_a_limit_is_refused(limited, options, cause):
    with pytest.raises(UnsupportedError, match=cause):
        limited(**options)
    [(name, value)] = options.items()
    assert getattr(limited(**{name: value - 1}).engine.options, name) == value - 1


def test_a_model_beyond_a_limit_is_refused(limited):
    with pytest.raises(ModelError, match=r"head_dim=16; .* head_dims=\(64, 80\)"):
        limited(RECIPES["llama"])
    with pytest.raises(ModelError, match=r"vocab_size=160001; .* max_vocab_size=160000"):
        limited(hf_overrides={"vocab_size": 160_001}, load_format="dummy")


@pytest.mark.parametrize(
    ("overrides", "size"),
    [
        ({"global_head_dim": 512}, 512),
        ({"per_layer_config": {"1": {"head_dim": 512}}}, 512),
        ({"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}, 192),
    ],
)
def test_the_heads_of_every_kind_of_layer_count(limited, overrides, size):
    with pytest.raises(ModelError, match=f"head_dim={size}; "):
        limited(hf_overrides=overrides)


@pytest.mark.parametrize(
    "limit", [{"max_model_len": 0}, {"max_num_seqs": "8"}, {"head_dims": 64}, {"head_dims": ()}]
)
def test_a_malformed_limit_names_itself(limit):
    with pytest.raises(ValueError, match=f"RunnerLimits.{next(iter(limit))} must be"):
        RunnerLimits(**limit)


@FULL_SUITES
def test_the_suite_stays_within_the_limits_and_the_report_shows_them(install):
    install("limited", module="tests.kernels.limited_vendor")
    report = run_suite("limited", Settings())
    assert_passed(report)
    assert report.limits["head_dims"] == [64, 80] and "max_num_seqs=8" in to_markdown([report])
    checks = {check.name.removeprefix("runner."): check for check in report.checks}
    for name in ("long_context", "large_step", "many_sequences", "large_cache", "head_size[80]"):
        assert checks[name].outcome == "passed", checks[name].note
    assert checks["head_size[96]"].note == "it needs 96, and the backend states head_dims=(64, 80)"


@FULL_FAULTS
def test_a_limit_that_is_overstated_by_one_fails(install):
    install("limited", module="tests.kernels.limited_vendor")
    [check] = run_suite("overstated", Settings(checks=("runner.long_context",))).checks
    assert check.outcome == "failed" and "A[1535:1536]" in check.failure.scenario
