"""`Soak`: one runner under thousands of changing steps, each of which is checked."""

from __future__ import annotations

from typing import Final

import numpy as np

from conformance_tests.kit.references import oracle
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.script import Part, Seq, describe, ints
from conformance_tests.kit.subject import Subject
from fd_backends.contract import ALL_BANNED, LogitEdits, Replacements, SamplingPlan, StepResult

STEADY_STEPS: Final = 1_100
"""So many steps in a row only decode."""
_MAX_SEQS: Final = 4
_MAX_ROWS: Final = 128
_TEXTS: Final = 7


class Soak:
    """Sequences arrive, are prefilled in chunks, decode, sit out and leave their blocks to others.

    The steps' sizes, tokens, blocks and settings never repeat, so a cache that is keyed on any of
    them keeps growing. Some rows have their logits replaced, and some draws fail.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._model = subject.model_of(subject.recipe.one_layer("one"))
        slots_each = subject.capped("max_cache_slots", 1 << 30) // (_MAX_SEQS + 1)
        self._longest = subject.capped(
            "max_model_len",
            min(STEADY_STEPS, slots_each // subject.block_size * subject.block_size),
        )
        self._max_seqs = subject.capped("max_num_seqs", _MAX_SEQS)
        self._max_rows = subject.capped("max_num_batched_tokens", _MAX_ROWS)
        self._texts = [Seq(f"T{number}", self._longest).tokens for number in range(_TEXTS)]
        self._logits = np.stack([self._model.logits(text) for text in self._texts])
        self._blocks_each = -(-self._longest // subject.block_size)
        self._num_blocks = (self._max_seqs + 1) * self._blocks_each
        self._prompt_length = min(self._longest, 2 * max(subject.block_span, 64) + 9)
        share = min(self._longest, -(-self._max_rows // self._max_seqs))
        bounds = [[Seq("bound", self._longest)[:share] for _ in range(self._max_seqs)]]
        self._max_rows = min(self._max_rows, share * self._max_seqs)
        self.driver = Driver(subject, self._model, bounds, num_blocks=self._num_blocks)
        self.steps_done = 0

    def run(self, seed: int, steps: int, *, decode_only: bool = False) -> list[StepResult]:
        """Run steps that the seed decides, and return the first few results.

        With `decode_only`, each row is a sequence's next token, and one sequence is in every step.
        """
        contents = np.random.default_rng(seed)
        free = contents.permutation(self._num_blocks).tolist()
        done: dict[Seq, int] = {}
        results = []
        for number in range(steps):
            while len(done) < self._max_seqs:
                text = int(contents.integers(_TEXTS))
                blocks = [free.pop(contents.integers(len(free))) for _ in range(self._blocks_each)]
                length = int(contents.integers(self._prompt_length // 2, self._prompt_length + 1))
                length = self._longest if decode_only and not done else length
                done[Seq(f"T{text}", length, self._texts[text], blocks)] = 0
            parts = (self._decode if decode_only else self._schedule)(done, contents)
            self.steps_done += 1
            self._subject.judge.scenario = (
                f"step {self.steps_done:,} of one runner, which holds "
                f"{describe([parts]).partition(': ')[2]}"
            )
            result = self._step(parts, number, contents)
            results += [result] * (number < 20)
            for part in parts:
                done[part.seq] = part.end
                if part.end == part.seq.length:
                    del done[part.seq]
                    free += part.seq.blocks
        return results

    def _decode(self, done: dict[Seq, int], sizes: np.random.Generator) -> list[Part]:
        running = [*done][: sizes.integers(1, len(done) + 1)]
        return [seq[done[seq]].only(draws=1) for seq in running]

    def _schedule(self, done: dict[Seq, int], sizes: np.random.Generator) -> list[Part]:
        """A sequence decodes its last few tokens. One step in five scores a chunk."""
        seqs, parts, room = [*done], list[Part](), self._max_rows
        for index in sizes.permutation(len(seqs))[: sizes.integers(1, len(seqs) + 1)]:
            seq, start = seqs[index], done[seqs[index]]
            end = start + max(1, min(room, seq.length - 3 - start, int(sizes.integers(20, 100))))
            if room > 0:
                parts.append(
                    seq[start:end].only(scored=not parts and sizes.random() < 0.2, draws=1)
                )
            room -= end - start
        return parts

    def _step(self, parts: list[Part], number: int, contents: np.random.Generator) -> StepResult:
        driver, judge = self.driver, self._subject.judge
        limit, rows = self._subject.limit(self._model), len(parts)
        batch, allowed = driver.batch(parts), contents.permutation(driver.info.vocab_size)[:9]
        if number % 4 == 0:
            plan = self._busy_plan(rows, allowed.tolist(), contents)
        else:
            plan = SamplingPlan(
                draw=plans.draw_settings(rows, driver.info.vocab_size),
                raw_query=plans.query(rows, top_k=0, entropy=False),
            )
        step = driver.runner.forward(batch)
        if number % 8 == 0:
            driver.runner.read_logits(step, plan.edits or LogitEdits(), ints([0]))
        driver.runner.sample(step, plan)
        result = driver.collect(step, batch, plan)

        texts = [int(part.seq.name[1:]) for part in parts]
        logits, drawn = self._logits[texts, [part.end - 1 for part in parts]], result.token_ids
        is_token = (drawn >= 0) & (drawn < logits.shape[1])
        if plan.edits and rows > 2:
            judge.equal("the draw of row 2, which has no token left", int(drawn[2]), ALL_BANNED)
            is_token[2] = True
        judge.require(is_token.all(), "token_ids", "a token in each row", drawn)
        if plan.edits:
            judge.require(drawn[0] in allowed, "the token of the masked row 0", allowed, drawn[0])
        else:
            judge.close(
                "the greedy tokens' logits", logits[range(rows), drawn], logits.max(1), 2 * limit
            )
        assert result.raw_scores is not None and plan.raw_query is not None
        oracle.check_scores(
            judge, "raw_scores", result.raw_scores, logits, drawn.tolist(), plan.raw_query, limit
        )
        for span, scores in zip(batch.score_spans, result.span_scores, strict=True):
            own, about = self._logits[texts[0], parts[0].span], f"the span of {parts[0]}"
            oracle.check_scores(judge, about, scores, own, span.targets.tolist(), span.query, limit)
        return result

    def _busy_plan(
        self, rows: int, allowed: list[int], contents: np.random.Generator
    ) -> SamplingPlan:
        """Every kind of edit, filter and query, with a mask on row 0."""
        size = self.driver.info.vocab_size
        draw = plans.draw_settings(
            rows, size, temperature=0.8, top_k=50, top_p=0.9, uniform=0.99 * contents.random(rows)
        )
        edits = LogitEdits(
            replacements=Replacements(
                rows=ints([0]), logits=contents.random((1, size), np.float32)
            ),
            penalties=plans.presence([{allowed[0]: 1}] * rows, 0.5),
            bias=plans.sparse([{allowed[1]: 1}] * rows),
            masks=plans.masks({0: allowed} | ({2: []} if rows > 2 else {}), size),
        )
        processed = plans.query(rows, top_k=0, entropy=False)
        return SamplingPlan(
            draw=draw, edits=edits, raw_query=plans.query(rows), processed_query=processed
        )
