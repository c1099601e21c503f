import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models import crafted
from conformance_tests.kit.models.given import with_given_model
from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.references.replies import own_logprobs
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.play_and_shrink import play, play_briefly
from conformance_tests.kit.scripts.script import Seq, prefill_then_decode
from fd_backends import ModelError, SamplingParams
from fd_backends.tokenizer.files import load_tokenizer

PASSAGE = (
    "A lighthouse keeper trims the wick at dusk, winds the clockwork that turns the lens, and "
    "writes the weather in the log. Ships far out count the seconds between flashes, and so learn "
    "which coast lies ahead: 3 short and 1 long mean the northern reef. 灯塔 stands for the same."
)


@pytest.mark.parametrize("name", RECIPES)
def test_family(subject, name):
    """A declared architecture gives transformers' logprobs; any other raises `ModelError`."""
    if name == "gemma3" and subject.dtype == "float16":
        pytest.skip("Gemma 3's published models overflow float16")
    model = subject.models[subject.family(name)]
    if RECIPES[name].architecture in subject.architectures:
        play(subject, prefill_then_decode(Seq("A", 90), Seq("B", 15)), model)
    else:
        with subject.judge.refusal("LLM", ModelError, RECIPES[name].architecture):
            subject.llm(model)


def test_real_model(subject, given_model, real_model):
    """The checkpoint given with --model gives transformers' logprobs."""
    with_given_model(subject, given_model)
    size = real_model.config["vocab_size"]
    if tokenizer := load_tokenizer(real_model.folder):
        tokens = tokenizer.encode(PASSAGE)
    else:
        tokens = Seq("A", 70).tokens
    tokens = [token % size for token in tokens[: real_model.config["max_position_embeddings"]]]
    a, b = Seq("A", len(tokens) - 1, tokens), Seq("B", 15, tokens[-16:])
    play(subject, prefill_then_decode(a, b), real_model)


@pytest.mark.parametrize("damage", ["missing", "extra", "misshapen"])
def test_bad_weight_is_refused(subject, judge, tmp_path, damage):
    """`load_model` raises `ModelError`, naming the weight, if it would not honour a checkpoint."""
    shutil.copytree(subject.model.folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    name = (
        "model.layers.1.mlp.surprise.weight"
        if damage == "extra"
        else "model.layers.1.mlp.down_proj.weight"
    )
    weights[name] = np.ones((64, 8), np.float32)
    if damage == "missing":
        del weights[name]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    judge.scenario = f"a checkpoint in which {name} is {damage}"
    with judge.refusal("load_model", ModelError, name):
        subject.runner().load_model(subject.spec(subject.model, folder=tmp_path))


def test_option_is_honoured_or_refused(subject, judge):
    """A config option either takes effect, or `load_model` raises a `ModelError` that names it."""
    model = subject.models[subject.recipe.but("gelu", hidden_act="gelu")]
    try:
        play(subject, [[Seq("A", 20)[:]]], model)
    except ModelError as error:
        judge.require("hidden_act" in str(error), "the message", "one that names hidden_act", error)


def test_config_comes_from_the_spec(subject, judge):
    """A runner reads `ModelSpec.config`, which holds the user's overrides, and not the file."""
    changed = subject.models[subject.recipe.but("eps", tie_word_embeddings=False, rms_norm_eps=0.5)]
    judge.scenario = "hf_overrides sets rms_norm_eps to 0.5"
    prompt = Seq("A", 12).tokens
    llm = subject.llm(hf_overrides={"rms_norm_eps": 0.5})
    [result] = llm.generate(
        [prompt], SamplingParams(max_tokens=0, prompt_logprobs=0, logprobs_mode="raw_logits")
    )
    actual = own_logprobs(result.prompt_logprobs[1:], prompt[1:])
    judge.close(
        "the prompt's logits",
        actual,
        changed.logits(prompt)[range(12), prompt[1:]],
        subject.limit(changed),
    )


def test_dummy_weights(subject, judge, tmp_path):
    """`load_format="dummy"` needs no weight file, and gives the same finite results each time."""
    shutil.copy(subject.model.folder / "config.json", tmp_path)
    model = type(subject.model)("dummy", tmp_path)
    judge.scenario = "a folder with only config.json, loaded twice"
    params = SamplingParams(max_tokens=3, temperature=0, logprobs=0)
    first, second = (
        subject.llm(model, load_format="dummy").generate([[1, 2, 3]], params)[0].outputs[0]
        for _ in range(2)
    )
    judge.equal("the finish_reason", (first.finish_reason, first.error), ("length", None))
    judge.equal("the second engine's output", second, first)


def test_model_info_and_close(subject, judge):
    """`load_model` reports true sizes, and `close` is safe at any stage and when repeated."""
    subject.runner().close()
    config = subject.model.config
    _, kv_heads, head_dim = subject.model.recipe.heads
    values = subject.block_size * config["num_hidden_layers"] * 2 * kv_heads * head_dim
    least = values * np.dtype(subject.dtype).itemsize
    longest = subject.capped("max_model_len", own := config["max_position_embeddings"])
    for asked, expected in ((None if longest == own else longest, longest), (100, 100)):
        judge.scenario = f"max_model_len={asked}"
        runner = subject.runner()
        info = runner.load_model(subject.spec(subject.model, max_model_len=asked))
        judge.equal("ModelInfo.max_model_len", info.max_model_len, expected)
        free = runner.free_memory().num_bytes
        judge.require(
            least <= info.block_bytes <= free,
            "block_bytes",
            f"from its keys' and values' {least} to the {free} free",
            info.block_bytes,
        )
        runner.close()
        runner.close()

    judge.scenario = "collect a step that was never sampled; close with a step in flight"
    driver = Driver(subject, subject.model)
    driver.step(batch := driver.batch([Seq("A", 9)[:]]), None)
    driver.runner.forward(batch)
    driver.runner.close()


def test_outliers(subject):
    """A few activations may be thousands of times the others, as in real models."""
    play_briefly(subject, crafted.outlier_model(subject.recipe, subject.outlier_peak))


def test_long_sums(subject):
    """A product over 25,600 values is as precise as a sum in float32 makes it."""
    a = Seq("A", 40)
    script = [[a[:34]], *([a[at]] for at in range(34, 40))]
    play_briefly(subject, crafted.long_sum_model(subject.recipe), script)
