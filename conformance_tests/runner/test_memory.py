import threading

import psutil

from conformance_tests.kit import oracle
from conformance_tests.kit.driver import Driver
from conformance_tests.kit.script import Seq, describe

ROWS = 1024


def test_scoring_memory_is_bounded(subject, judge):
    """A span's logits are made in slices, so memory does not grow as rows x vocabulary."""
    model, a = subject.wide_model, Seq("A", ROWS)
    script = [[a[:].only(scored=True)]]
    driver = Driver(subject, model, script)
    batch = driver.batch(script[0], top_k=0, entropy=False)
    judge.scenario = f"{driver.info.vocab_size} ids; {describe(script)}"
    driver.step(driver.batch([a[:].only(draws=1)]), driver.greedy_plan(driver.batch([a[:]])))

    def resident():
        """Of one rank, on average, if there are several."""
        return sum(process.memory_info().rss for process in processes) // subject.ranks

    processes, done = [psutil.Process(), *psutil.Process().children()], threading.Event()
    used, free = [resident()], driver.runner.free_memory()

    def watch():
        while not done.wait(0.005):
            used.append(resident())

    threading.Thread(target=watch, daemon=True).start()
    try:
        [scores] = driver.step(batch, None).span_scores
    finally:
        done.set()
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

    rows = [*range(0, 70, 3), ROWS - 1]
    expected = oracle.log_softmax(model.logits_at(a.tokens, rows))[
        range(len(rows)), [a.tokens[row + 1] for row in rows]
    ]
    judge.close(
        f"the logprobs of rows {rows}", scores.logprobs[rows], expected, subject.limit(model)
    )
