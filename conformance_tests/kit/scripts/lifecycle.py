"""Taking an engine through updates and sleep, and holding its replies against the reference."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.references.replies import own_logprobs, reference_logprobs
from conformance_tests.kit.scripts.script import Seq
from conformance_tests.kit.subject import Subject
from fd_backends import LLM, InvalidRequestError, SamplingParams
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.tensor_files import TensorFiles

_ASKED: Final[dict[str, Any]] = {
    "max_tokens": 3, "seed": 1, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0,
}  # fmt: skip
_LONGEST: Final = 21
_LOST_IN_SLEEP: Final = (
    "Part of a weight does not survive `move_weight` or its like for experts, parameters or "
    "quantized weights: look at biases, zero points and permutations, and at a repacking that is "
    "done twice. Or a table that was made at load is freed with the cache and not made again."
)
_OUTLIVES_AN_UPDATE: Final = (
    "Something that was made from the old weights outlives them, such as a repacked copy, a bias "
    "or a permutation that is kept by name, or a captured graph. Or a table that was made at load "
    "is dropped with them and not made again."
)


class Reply(NamedTuple):
    """All that a request reported, over its prompt and its new tokens."""

    tokens: list[int]
    logprobs: NDArray[Any]
    """Of each token but the first."""
    routed_experts: NDArray[Any] | None


def start(subject: Subject, model: Model, **options: Any) -> LLM:
    """An engine for a kind's model. Its batch is small, so that warming up again costs little."""
    rows = subject.capped("max_num_seqs", 4)
    options |= {"kv_cache_dtype": model.kv_cache_dtype or subject.dtype}
    return subject.llm(model, quantization=model.quantization, max_num_seqs=rows, **options)


def replies(subject: Subject, llm: LLM, longest: int = _LONGEST) -> list[Reply]:
    """Prefill three prompts, which pass each recipe's window, and decode them in a padded batch."""
    prompts = [Seq(name, length).tokens for name, length in (("A", longest), ("B", 13), ("C", 2))]
    try:
        results = llm.generate(prompts, SamplingParams(**_ASKED, return_routed_experts=True))
    except InvalidRequestError:  # The model has no experts, or the runner does not report them.
        results = llm.generate(prompts, SamplingParams(**_ASKED))
    subject.watch_graphs(llm.engine.runner)
    found = []
    for prompt, result in zip(prompts, results, strict=True):
        [output] = result.outputs
        subject.judge.equal("a reply's error", output.error, None)
        tokens = prompt + output.token_ids
        entries: list[Any] = [*(result.prompt_logprobs or [])[1:], *(output.logprobs or [])]
        logprobs = own_logprobs(entries, tokens[1:])
        routed = output.routed_experts
        found.append(
            Reply(tokens, np.array(logprobs), None if routed is None else np.array(routed))
        )
    return found


def check_replies(subject: Subject, model: Model, found: list[Reply]) -> None:
    """Compare the logprobs and the routed experts with the reference's."""
    judge = subject.judge
    for number, (tokens, logprobs, routed) in enumerate(found):
        rows = np.arange(len(logprobs))
        if model.has_experts:
            routing = model.routing(tokens[:-1])
            rows = rows[routing.clear_rows(subject.routing_type(model))]
            if routed is not None:
                chosen = np.sort(routed)[:, np.isfinite(routing.margins[0])]
                about = f"the routed_experts of request {number}, sorted"
                judge.equal(about, chosen[rows], routing.ids[rows])
        expected = reference_logprobs(model, tokens)[rows]
        about = f"the logprobs of request {number}"
        judge.close(about, logprobs[rows], expected, subject.limit(model))


def check_new_engine(
    subject: Subject, model: Model, longest: int = _LONGEST, **options: Any
) -> list[Reply]:
    """Return a new engine's replies, once they have been compared with the reference."""
    subject.judge.scenario = f"a new engine for the model {model.name}"
    with start(subject, model, **options) as llm:
        found = replies(subject, llm, longest)
    check_replies(subject, model, found)
    return found


def check_updates_and_sleep(
    subject: Subject, first: Model, second: Model, longest: int = _LONGEST, **options: Any
) -> None:
    """An engine changes between two models of one config. It must always give a new one's bits."""
    judge = subject.judge
    judge.scenario = f"a new engine for the model {first.name}"
    llm, done = start(subject, first, **options), [f"model {first.name}"]
    with_first = replies(subject, llm, longest)

    def begin(stage: str) -> None:
        done.append(stage)
        judge.scenario = "; generate; ".join(done)

    def expect(wanted: list[Reply], hint: str) -> None:
        try:
            _check_same(judge, replies(subject, llm, longest), wanted)
        except Violation as violation:
            violation.hint = violation.hint or hint
            raise

    for again in ("", " again"):  # The first sleep may leave something that the second trusts.
        begin(f"sleep at level 1{again}, and wake up")
        llm.sleep(1)
        llm.wake_up()
        expect(with_first, _LOST_IN_SLEEP)

    with_second = check_new_engine(subject, second, longest, **options)
    begin("update from a folder")
    llm.update_weights(second.folder)
    expect(with_second, _OUTLIVES_AN_UPDATE)

    begin("sleep at level 0, and wake up")
    llm.sleep(0)
    llm.wake_up()
    expect(with_second, _LOST_IN_SLEEP)

    begin("sleep at level 2, wake the weights, update, and wake the cache")
    llm.sleep(2)
    llm.wake_up(["weights"])
    needs_folder = "quantization_config" in first.config  # Arrays can only hold float weights.
    arrays = {} if needs_folder else dict(TensorFiles(FolderVersion(first.folder)))
    llm.update_weights(arrays or first.folder)
    for array in arrays.values():
        array.fill(0)  # They are the trainer's, and the runner may keep no reference to them.
    llm.wake_up(["kv_cache"])
    expect(with_first, _OUTLIVES_AN_UPDATE)

    begin("sleep at level 1, update, sleep at level 1 again, and wake up")
    llm.sleep(1)
    llm.update_weights(second.folder)
    llm.sleep(1)
    llm.wake_up()
    expect(with_second, f"{_LOST_IN_SLEEP} Or waking brings the weights from before the update.")


def _check_same(judge: Judge, found: list[Reply], wanted: list[Reply]) -> None:
    for number, (reply, expected) in enumerate(zip(found, wanted, strict=True)):
        about = f"request {number}, beside a new engine's"
        judge.same_bits(f"the logprobs of {about}", reply.logprobs, expected.logprobs)
        judge.equal(f"the tokens of {about}", reply.tokens, expected.tokens)
        judge.equal(f"the routed_experts of {about}", reply.routed_experts, expected.routed_experts)
