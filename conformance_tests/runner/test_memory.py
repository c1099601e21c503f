"""Memory, and what time does to a runner. These come last, after the checks of its values."""

import itertools
import threading

import pytest

from conformance_tests.kit.memory import LARGE_LEAKS, check_for_leaks, own_processes, resident_bytes
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.script import Seq, describe
from conformance_tests.kit.scripts.soak import STEADY_STEPS, Soak
from conformance_tests.runner.test_same_bits import assert_same
from fd_backends.contract import Feature, RunnerOptions

pytestmark = pytest.mark.size

ROWS = 1024


def test_soak(subject, judge):
    """Through over 2,000 steps of changing batches, results stay right and memory does not grow.

    At the end, the first steps still give the bits that they gave at the start.
    """
    soak, seeds, half = Soak(subject), itertools.count(1), 350
    first = soak.run(0, 300)
    soak.run(next(seeds), STEADY_STEPS, decode_only=True)

    def one_more_round():
        soak.run(next(seeds), half)
        soak.run(next(seeds), half, decode_only=True)
        judge.scenario = f"{soak.steps_done:,} steps of one runner"

    while soak.steps_done < subject.sizes.soak_steps - 2 * half:
        one_more_round()
    check_for_leaks(judge, soak.driver.runner, one_more_round, 2 * half, "step")
    again = soak.run(0, len(first))
    judge.scenario = f"the first steps, and the same again after {soak.steps_done:,}"
    assert_same(judge, again, first)


def test_closing_frees_memory(subject, judge):
    """A runner that is closed and dropped leaves neither its weights nor its cache behind."""
    if subject.ranks > 1:
        pytest.skip("the memory is in the ranks' processes")
    model = subject.model_of(subject.recipe.one_layer("heavy", intermediate_size=16_384))
    script = [[Seq("A", 3)[:]]]

    def use_a_runner():
        judge.scenario = "loading a model of 3 million weights, running one step, and closing it"
        runner = subject.backend.create_runner(
            RunnerOptions(dtype=subject.dtype, device=subject.device)
        )
        driver = Driver(subject, model, script, runner=runner, warm_up=False)
        driver.step(batch := driver.batch(script[0]), driver.greedy_plan(batch))
        runner.close()

    use_a_runner()
    observer = Driver(subject, subject.model, warm_up=False).runner
    check_for_leaks(judge, observer, use_a_runner, 1, "runner", LARGE_LEAKS)


def test_updates_free_memory(subject, judge):
    """Weight updates, and sleeping and waking up, leave no old weights or caches behind."""
    subject.require(Feature.WEIGHT_UPDATE)
    model = subject.model_of(subject.recipe.one_layer("heavy", intermediate_size=16_384))
    llm = subject.llm(model, num_blocks=subject.num_blocks, enforce_eager=True)

    def update_and_sleep():
        judge.scenario = "updating a model of 3 million weights, sleeping, and waking up"
        llm.update_weights(model.folder)
        llm.sleep()
        llm.wake_up()

    update_and_sleep()
    check_for_leaks(judge, llm.engine.runner, update_and_sleep, 1, "update", LARGE_LEAKS)


def test_scoring_memory_is_bounded(subject, judge):
    """A span's logits are made in slices, so memory does not grow as rows x vocabulary."""
    model, a = subject.wide_model, Seq("A", ROWS)
    if model.config["vocab_size"] < 100_000:
        pytest.skip("within the stated max_vocab_size, all the logits fit in a few slices")
    script = [[a[:].only(scored=True)]]
    driver = Driver(subject, model, script)
    batch = driver.batch(script[0], top_k=0, entropy=False)
    judge.scenario = f"{driver.info.vocab_size} ids; {describe(script)}"
    driver.step(driver.batch([a[:].only(draws=1)]), driver.greedy_plan(driver.batch([a[:]])))

    processes = own_processes()

    def resident():
        """Of one rank, on average, if there are several."""
        return resident_bytes(processes) // subject.ranks

    used, free, done = [resident()], driver.runner.free_memory(), threading.Event()

    def watch():
        while not done.wait(0.005):
            used.append(resident())

    (watcher := threading.Thread(target=watch)).start()
    try:
        driver.step(batch, None)
    finally:
        done.set()
        watcher.join()
    grown = max(*used, resident()) - used[0]
    if not free.shared_with_host:  # Device allocators keep what they once took.
        grown = max(
            grown, (free.num_bytes - driver.runner.free_memory().num_bytes) // subject.ranks
        )
    whole = 4 * ROWS * driver.info.vocab_size
    judge.require(
        grown < 0.6 * whole,
        "the memory added",
        f"well under the {whole >> 20} MiB of all the logits",
        f"{grown >> 20} MiB",
    )
