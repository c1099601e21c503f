"""The option `quantization`, through the engine."""

from safetensors.numpy import load_file

from conformance_tests.kit.references.replies import own_logprobs, reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams, UnsupportedError
from fd_backends.contract import Feature

PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
PROMPT = Seq("A", 9).tokens


def test_quantization_option(subject, judge):
    """A mode gives the rounded model's logprobs, or is refused. It is never ignored."""
    if not subject.declares(Feature.INT8_ACTIVATIONS):
        with judge.refusal("LLM with w4a8", UnsupportedError, "w4a8"):
            subject.llm(quantization="w4a8")
    if not subject.runner().quantizes:
        with judge.refusal("LLM with wint4", UnsupportedError, "wint4"):
            subject.llm(quantization="wint4")
        return
    model = subject.rounded(subject.recipe, "wint4")
    judge.scenario = "four greedy tokens with quantization='wint4'"
    [output] = subject.llm(model, quantization="wint4").generate([PROMPT], PARAMS)[0].outputs
    expected = reference_logprobs(model, PROMPT + output.token_ids)[-PARAMS.max_tokens :]
    actual = own_logprobs(output.logprobs, output.token_ids)
    judge.close("the logprobs", actual, expected, subject.limit(model))


def test_quantized_weight_update(subject, judge):
    """An update is rounded as the first weights were. After a sleep too, it equals a new engine."""
    subject.require(Feature.WEIGHT_UPDATE)
    mode = "w4a8" if subject.declares(Feature.INT8_ACTIVATIONS) else "wint4"
    subject.require_quantization(mode)
    other, llm = subject.models[subject.recipe.retrained()], subject.llm(quantization=mode)
    judge.scenario = f"{mode}; update from arrays; sleep; wake up"
    llm.update_weights(load_file(other.folder / "model.safetensors"))
    llm.sleep()
    llm.wake_up()
    actual, expected = (
        one.generate([PROMPT], PARAMS)[0].outputs
        for one in (llm, subject.llm(other, quantization=mode))
    )
    judge.equal("the results", actual, expected)
