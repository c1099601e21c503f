import dataclasses
from concurrent.futures import ThreadPoolExecutor

from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.play_and_shrink import play
from conformance_tests.kit.scripts.recorded_run import check_same_rows
from conformance_tests.kit.scripts.script import Seq, describe, ints
from fd_backends.contract import CarriedTokens, Feature, LogitEdits, SamplingPlan


def busy_script():
    a, b, c = Seq("A", 40), Seq("B", 24), Seq("C", 9)
    return [
        [a[:21], b[:7]],
        [b[7], a[21:35], c[:4]],
        *([a[35 + i], b[8 + i], c[4 + i]] for i in range(4)),
        [a[39]],
    ]


def run(subject, script, plan_for=None, **options):
    driver, results = Driver(subject, subject.model, script, **options), []
    for parts in script:
        batch = driver.batch(parts)
        results.append(
            driver.step(
                batch,
                plan_for(len(batch.sample_rows), driver.info.vocab_size)
                if plan_for
                else driver.greedy_plan(batch),
            )
        )
    return results


def assert_same(judge, actual, expected):
    for step, pair in enumerate(zip(actual, expected, strict=True), 1):
        arrays = [plans.arrays_in(result, f"step {step}: result") for result in pair]
        for (path, got), (_, wanted) in zip(*arrays, strict=True):
            judge.same_bits(path, got, wanted)


def test_repeatable(subject, judge):
    """The same steps give the same bits, in another runner too."""
    script = busy_script()
    judge.scenario = f"twice: {describe(script)}"
    assert_same(judge, run(subject, script), run(subject, script))


def test_runners_are_independent(subject, judge):
    """Two runners in a process share no cache, and a runner may be called from any thread."""
    script, other = busy_script(), Seq("other", 32)
    judge.scenario = f"each step in a new thread, between another runner's: {describe(script)}"
    ours, theirs, results = (
        Driver(subject, subject.model, script),
        Driver(subject, subject.model),
        [],
    )
    for parts in script:
        batch = ours.batch(parts)
        with ThreadPoolExecutor(1) as thread:
            results.append(thread.submit(ours.step, batch, ours.greedy_plan(batch)).result())
        theirs.step(theirs.batch([other[:].only()]), None)
    assert_same(judge, results, run(subject, script))


def test_warm_up_changes_nothing(subject, judge):
    """`warm_up` changes no bit of any later result."""
    script = busy_script()
    judge.scenario = f"with and without warm_up: {describe(script)}"
    assert_same(judge, run(subject, script), run(subject, script, warm_up=False))


def test_observing_changes_nothing(subject, judge):
    """Queries and spans, a row's own or its neighbours', change no bit of a token or a logprob."""
    script = busy_script()

    def observed(scored, **asked):
        def plan_for(rows, size):
            # The first row always asks for the same, so that there are logprobs to compare.
            top_k = [12] + [asked.get("top_k", -1)] * (rows - 1)
            return SamplingPlan(
                draw=plans.draw_settings(rows, size, temperature=0.8, top_p=0.9, uniform=0.71),
                raw_query=plans.query(rows, top_k=top_k, entropy=asked.get("entropy", False)),
                processed_query=plans.query(rows) if asked.get("processed") else None,
            )

        steps = [
            [part.only(scored=part.seq.name in scored, draws=1) for part in step] for step in script
        ]
        return run(subject, steps, plan_for)

    quiet = observed("")
    for scored, asked in (
        ("", {"entropy": True}),
        ("", {"top_k": subject.capped("max_logprobs", 30)}),
        ("", {"processed": True}),
        ("B", {}),
        ("ABC", {"top_k": 5, "entropy": True}),
    ):
        judge.scenario = (
            f"with and without {asked or ''} and spans for {scored or 'none'}: {describe(script)}"
        )
        for step, (loud, plain) in enumerate(zip(observed(scored, **asked), quiet, strict=True), 1):
            judge.same_bits(f"step {step}: token_ids", loud.token_ids, plain.token_ids)
            judge.same_bits(
                f"step {step}: the top logprobs of row 0",
                loud.raw_scores.top_logprobs[0, :12],
                plain.raw_scores.top_logprobs[0, :12],
            )
    judge.scenario = f"with spans for A alone, and for all: {describe(script[:1])}"
    assert_same(judge, *([observed(scored)[0].span_scores[0]] for scored in ("ABC", "A")))


def test_batch_invariance(subject, judge):
    """With `batch_invariant` or `deterministic`, a row's bits depend only on its tokens."""
    subject.require_invariance()
    check_invariance(subject, judge)
    if subject.deterministic and subject.declares(Feature.BATCH_INVARIANT):
        subject.deterministic = False  # That feature holds without the option.
        check_invariance(subject, judge)


def check_invariance(subject, judge):
    a, b, crowd = (
        Seq("A", 300),
        Seq("B", 70),
        [Seq(f"S{number}", 3, Seq("T", 3).tokens) for number in range(40)],
    )
    whole = play(subject, [[a[:]]]).rows(a)
    shared = 272 - 272 % subject.block_size
    follower = Seq("A after its prefix", 300, a.tokens, shares=a, shared=shared)
    for seq, script in (
        (a, [[a[at]] for at in range(20)]),
        (
            a,
            [
                [a[:7], b[:50]],
                [b[50], a[7:40]],
                [*(s[:2] for s in crowd), a[40]],
                [a[41], *(s[2] for s in crowd)],
            ],
        ),
        (a, [[a[:250]], *([a[at]] for at in range(250, 262)), [b[:], a[262:299]], [a[299]]]),
        (follower, [[a[:280]], [follower[max(0, shared - 12) : 290]], [follower[290]]]),
    ):
        in_parts = play(subject, script).rows(seq)
        judge.scenario = f"{describe([[a[:]]])}, against {describe(script)}"
        check_same_rows(judge, in_parts, whole)


def test_overlap(subject, judge):
    """With `overlap`, two steps in flight, linked by `carried`, give the bits of one at a time."""
    subject.require(Feature.OVERLAP)
    a, b, c, d = (Seq(name, 12) for name in "ABCD")
    script = [
        [d[:4].only(scored=True), a[:5], b[:7]],
        [b[7], c[:6], d[4:6].only(), a[5]],
        [c[6], a[6]],
        [d[6:8].only(scored=True)],
        [a[7], b[8], c[7]],
        [c[8], a[8], b[9]],
    ]
    script = [[part.only(draws=1) if part.draws else part for part in step] for step in script]
    judge.scenario = (
        f"each token carried from the step before, where B's last draws fail: {describe(script)}"
    )

    def plan_for(driver, batch, parts):
        drawing = [part for part in parts if part.draws]
        failing = {row: [] for row, part in enumerate(drawing) if part.seq is b and part.end > 8}
        plan = driver.greedy_plan(batch)
        if not failing:
            return plan
        return SamplingPlan(
            draw=plan.draw, edits=LogitEdits(masks=plans.masks(failing, driver.info.vocab_size))
        )

    driver, expected = Driver(subject, subject.model, script), []
    for parts in script:
        batch = driver.batch(parts)
        expected.append(driver.step(batch, plan_for(driver, batch, parts)))
        for part, token in zip(
            (part for part in parts if part.draws), expected[-1].token_ids.tolist(), strict=True
        ):
            part.seq.tokens[part.end] = max(token, 0)

    driver, actual, flight, before = Driver(subject, subject.model, script), [], None, []
    for parts in script:
        batch, drawing = driver.batch(parts), [part.seq for part in parts if part.draws]
        if links := [
            (row, before.index(seq))
            for seq, row in zip(drawing, batch.sample_rows, strict=True)
            if seq in before
        ]:
            rows, sources = map(ints, zip(*links, strict=True))
            batch.token_ids[rows] = 1
            batch = dataclasses.replace(batch, carried=CarriedTokens(rows=rows, sources=sources))
        handle = driver.runner.forward(batch)
        if flight:
            actual.append(driver.collect(*flight))
        flight, before = (handle, batch, plan_for(driver, batch, parts)), drawing
        if drawing:
            driver.runner.read_logits(handle, LogitEdits(), ints([0]))
            driver.runner.sample(handle, flight[2])
    assert_same(judge, [*actual, driver.collect(*flight)], expected)


FOR_ANY_MODEL = {
    check.__name__.removeprefix("test_"): check
    for check in (
        test_warm_up_changes_nothing,
        test_batch_invariance,
        test_overlap,
    )
}
"""The checks that other files repeat on a model of their own, by name."""
