"""On `cpu`, a request's results are the same bits under every schedule, and with any drafts."""

import dataclasses
import functools
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance_tests.kit.models.recipes import ALL_RECIPES, RECURRENT_RECIPES
from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER
from conformance_tests.kit.scripts.script import Seq
from fd_backends import LLM, GuidedDecodingParams, SamplingParams
from tests.engine.cache.watching_states import watch_states
from tests.engine.speculation.drafting import dictate
from tests.levels import CI, FULL_SUITES
from tests.scripted import drain

TEXTS = [Seq(name, 60).tokens for name in "AB"]
PARAMS = [
    SamplingParams(max_tokens=14, temperature=0, logprobs=2),
    SamplingParams(max_tokens=9, seed=1, n=3, prompt_logprobs=0, entropy=True, logprobs=0),
    SamplingParams(max_tokens=0, prompt_logprobs=3),
    SamplingParams(
        max_tokens=0, prompt_logprobs=1, temperature=0.5, logprobs_mode="temperature_logprobs"
    ),
    SamplingParams(
        max_tokens=20,
        seed=2,
        top_p=0.9,
        repetition_penalty=1.3,
        frequency_penalty=0.5,
        stop=["a", "e"],
        prompt_logprobs=1,
        logprobs=0,
    ),
    SamplingParams(
        max_tokens=12,
        seed=3,
        logprobs=0,
        guided_decoding=GuidedDecodingParams(grammar='root ::= [a-z]{3,9} "!"'),
    ),
    SamplingParams(
        max_tokens=16,
        seed=4,
        n=2,
        min_tokens=6,
        bad_words=["qq", "rqr"],
        logit_bias=dict.fromkeys([*TOKENIZER.encode("qr").ids, EOS_IDS[0]], 20),
        logprobs=1,
        logprobs_mode="processed_logprobs",
        observers=["entropy_summary"],
    ),
    SamplingParams(
        max_tokens=16,
        seed=5,
        entropy=True,
        presence_penalty=1,
        enable_thinking=True,
        logits_processors=[("thinking_budget", {"max_tokens": 5})],
        guided_decoding=GuidedDecodingParams(regex="[0-9]{2}-the-[a-f]{3}"),
    ),
]
# A prompt is a prefix of one text, then a little of the other, so that prompts share blocks.
REQUESTS = st.tuples(
    st.integers(0, 1),
    st.sampled_from([1, 4, 15, 16, 17, 32, 33, 45]),
    st.sampled_from([0, 0, 5]),
    st.integers(0, len(PARAMS) - 1),
)
EVENTS = st.lists(
    st.one_of(
        REQUESTS, REQUESTS, st.integers(1, 6), st.tuples(st.just("abort"), st.integers(0, 9))
    ),
    min_size=4,
    max_size=24,
)
OPTIONS = st.fixed_dictionaries(
    {
        "block_size": st.sampled_from([1, 4, 16]),
        "max_num_batched_tokens": st.sampled_from([1, 3, 16, 17, 512]),
        "max_num_seqs": st.sampled_from([1, 3, 64]),
        "enable_prefix_caching": st.booleans(),
        "async_scheduling": st.booleans(),
        "num_threads": st.integers(1, 3),
    }
)
# No drafts, a method's own, or dictated ones that are right where the pattern has a 1. The draft
# model is the model itself, or another that has recurrent state if the model has none.
DRAFTS = st.one_of(
    st.none(),
    st.tuples(
        st.sampled_from(["1", "0", "1110", "10110011", "ngram", "itself", "another"]),
        st.integers(1, 6),
    ),
)


def prompt_of(request):
    text, length, tail, _ = request
    return TEXTS[text][:length] + TEXTS[1 - text][:tail]


MODELS = [
    ("llama", None),
    pytest.param(("qwen3.5", None), marks=CI),
    pytest.param(("qwen3.5-moe", "w4a8"), marks=FULL_SUITES),
    pytest.param(("qwen3-next", None), marks=FULL_SUITES),
    pytest.param(("deepseek-v3", None), marks=FULL_SUITES),
    pytest.param(("deepseek-v2", "w4a8"), marks=FULL_SUITES),
    pytest.param(("gpt-oss", None), marks=FULL_SUITES),
    pytest.param(("gemma4", None), marks=FULL_SUITES),
    pytest.param(("gemma4-moe", "wint4"), marks=FULL_SUITES),
    pytest.param(("glm4.5", "w4a8"), marks=CI),
    pytest.param(("qwen2", "wint4"), marks=CI),
    pytest.param(("llama", None, "int8"), marks=FULL_SUITES),
    pytest.param(("gemma4", None, "bfloat16"), marks=FULL_SUITES),
    pytest.param(("gpt-oss", None, "int8"), marks=FULL_SUITES),
    pytest.param(("deepseek-v3", None, "int8"), marks=FULL_SUITES),
    pytest.param(("glm4.5", None), marks=FULL_SUITES),
    pytest.param(("qwen2", None), marks=FULL_SUITES),
    pytest.param(("llama", "w8a8"), marks=FULL_SUITES),
    pytest.param(("glm4.5", "wint8"), marks=FULL_SUITES),
]


@pytest.fixture(scope="module", params=MODELS, ids=str)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def folder(case, models):
    """With float weights, the token that `StateWatch` fills free slots with is NaN."""
    recipe = ALL_RECIPES[case[0]]
    poisoned = case[0] in RECURRENT_RECIPES and not case[1]
    return models[recipe.with_poison() if poisoned else recipe].folder


@pytest.fixture(scope="module")
def drafters(case, folder, models):
    other = ALL_RECIPES["llama" if case[0] in RECURRENT_RECIPES else "qwen3.5"]
    return {"itself": folder, "another": models[other.with_poison()].folder}


@pytest.fixture(scope="module")
def start(case, folder, plugins):
    options = dict(zip(("quantization", "kv_cache_dtype"), case[1:], strict=False))
    return functools.partial(LLM, folder, backend="cpu", plugins=plugins, **options)


def params_of(request, llm):
    """With experts, two requests in three ask for them too."""
    asks = llm.engine.expert_layers is not None and request[1] % 3 > 0
    return dataclasses.replace(PARAMS[request[-1]], return_routed_experts=asks)


@pytest.fixture(scope="module")
def alone(start):
    with start(enable_prefix_caching=False, async_scheduling=False, max_num_seqs=1) as llm:
        yield functools.cache(
            lambda request: llm.generate([prompt_of(request)], params_of(request, llm))[0]
        )


def speculative_config(drafts, drafters):
    source, count = drafts
    method = {"model": drafters[source]} if source in drafters else {"method": "ngram"}
    return method | {"num_speculative_tokens": count, "adaptive": False}


def delay_masks(engine, pattern):
    """Have grammar masks come too late for their step, where the pattern has a 1."""
    masks, is_late = engine._executor._masks, itertools.cycle(pattern)
    wait, was_late = masks.wait, set()

    def waiting():
        words, may_end, missing = wait()
        late = {row for row in range(len(words)) if next(is_late) == "1"} - was_late
        was_late.clear()
        was_late.update(late)
        return words, may_end, sorted({*missing, *late})

    masks.wait = waiting


@settings(max_examples=160)
@given(
    options=OPTIONS,
    slots=st.sampled_from([80, 112, 800]),
    events=EVENTS,
    drafts=DRAFTS,
    late=st.sampled_from(["0", "10010"]),
    num_states=st.sampled_from([5, 8, 14, None]),
)
def test_any_schedule_gives_the_same_bits_and_returns_every_block(
    case, drafters, start, alone, options, slots, events, drafts, late, num_states
):
    if drafts and options["max_num_batched_tokens"] > 1:
        options = options | {"speculative_config": speculative_config(drafts, drafters)}
    if num_states and case[0] in RECURRENT_RECIPES:
        options = options | {"num_state_slots": num_states + (drafts[1] + 1 if drafts else 0)}
    with start(num_blocks=slots // options["block_size"], **options) as llm:
        engine, added, aborted, early = llm.engine, {}, set(), []
        watches = watch_states(engine)
        delay_masks(engine, late)
        if "speculative_config" in options and drafts[0].isdigit():
            dictate(
                llm,
                lambda one: alone(added[one.request_id]).outputs[one.index].token_ids,
                drafts[0],
            )
        for event in events:
            if isinstance(event, int):
                early += [delta for _ in range(event) for delta in engine.step()]
            elif event[0] == "abort":
                engine.abort(str(event[1]))
                aborted |= {str(event[1])} & added.keys()
            else:
                request = engine.prepare(prompt_of(event), params_of(event, llm))
                request.wait()
                engine.add(request)
                added[request.request_id] = event
        results = drain(engine, early)
        stats = engine.stats()
        for watch in watches:
            watch.check_owners()

    assert (stats.num_free_blocks, stats.num_running, stats.num_waiting) == (stats.num_blocks, 0, 0)
    assert results.keys() == added.keys()
    for id_, result in results.items():
        expected = alone(added[id_])
        if id_ in aborted:
            assert result.prompt_logprobs in (None, expected.prompt_logprobs)
            for output, whole in zip(result.outputs, expected.outputs, strict=True):
                assert output.token_ids == whole.token_ids[: len(output.token_ids)]
        else:
            assert result.outputs == expected.outputs
            assert (result.prompt_logprobs, result.prompt_entropy) == (
                expected.prompt_logprobs,
                expected.prompt_entropy,
            )


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_in_the_middle_of_scoring_loses_and_repeats_nothing(make_llm, caching):
    params = [
        SamplingParams(max_tokens=30, seed=1, ignore_eos=True),
        SamplingParams(max_tokens=4, seed=2, prompt_logprobs=2),
    ]
    prompts = [TEXTS[0][:12], TEXTS[1][:60]]
    tight = make_llm(num_blocks=5, max_num_batched_tokens=6, enable_prefix_caching=caching)
    [_, preempted], [_, expected] = (
        tight.generate(prompts, params),
        make_llm().generate(prompts, params),
    )
    assert tight.engine.stats().num_preemptions == 1
    assert (preempted.prompt_logprobs, preempted.outputs) == (
        expected.prompt_logprobs,
        expected.outputs,
    )
