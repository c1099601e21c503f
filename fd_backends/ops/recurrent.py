"""The portable convolution and gated delta rule, written once for torch and for Paddle."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fd_backends.contract import DeltaRuleOptions, Tensor
from fd_backends.ops.state_plan import Group, StatePlan


class RecurrentOps(ABC):
    """Advances recurrent states by a `StatePlan`. Inputs and results are float32.

    A subclass supplies the few calls that its framework spells in its own way.
    """

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return `x[rows]`."""

    @abstractmethod
    def put(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        """Do `x[rows] = values`. Of values for the same row, any may stay."""

    @abstractmethod
    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        """Cut x along an axis."""

    @abstractmethod
    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Join tensors along an axis."""

    @abstractmethod
    def with_zero_row(self, x: Tensor) -> Tensor:
        """Return x with zeros as one more entry of its first axis."""

    @abstractmethod
    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Reorder the axes of x."""

    @abstractmethod
    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """Multiply stacks of matrices, with no less than float32's precision."""

    @abstractmethod
    def softplus(self, x: Tensor) -> Tensor:
        """Return `log(1 + exp(x))`, which keeps its precision far from 0 on both sides."""

    def causal_conv(self, x: Tensor, weight: Tensor, states: Tensor, plan: StatePlan) -> Tensor:
        """Do what `Ops.causal_conv` does, without the activation."""
        _, kept, width = states.shape
        inputs = self.concat([self.take(states, plan.read).reshape([-1, width]), x], 0)
        *rows, written = plan.windows(kept + 1)
        taps = self.split(weight, [width] * (kept + 1), 0)
        out = self.take(inputs, rows[0]) * taps[0]
        for own, tap in zip(rows[1:], taps[1:], strict=True):
            out = out + self.take(inputs, own) * tap
        if written.shape[0]:
            self.put(states, plan.written, self.take(inputs, written).reshape([-1, kept, width]))
        return out

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, plan: StatePlan, options: DeltaRuleOptions
    ) -> Tensor:
        """Do what `Ops.gated_delta_rule` does."""
        (heads, key_dim, value_dim), rows = options.state_shape, qkv.shape[0]
        key_heads = options.num_key_heads
        both, values = self.split(qkv, [2 * key_heads * key_dim, heads * value_dim], 1)
        both = both.reshape([rows, -1, key_dim])
        both = both * ((both * both).sum(2) + options.eps).rsqrt().unsqueeze(2)
        both = self.concat([both] * (heads // key_heads), 2).reshape([rows, -1, key_dim])
        queries, keys = self.split(both, [heads, heads], 1)
        b, a = self.split(gates, [heads, heads], 1)
        log_decays = -options.a_log.values.exp() * self.softplus(a + options.dt_bias.values)
        inputs = [
            queries * key_dim**-0.5,
            keys,
            values.reshape([rows, heads, value_dim]),
            b.sigmoid().unsqueeze(2),
            log_decays.unsqueeze(2),
        ]
        if plan.places is None:
            return self._advance(plan.groups[0], states, inputs).reshape([rows, -1])
        inputs = [self.with_zero_row(x) for x in inputs]  # Such a row leaves a state as it is.
        results = [self._advance(group, states, inputs) for group in plan.groups]
        return self.take(self.concat(results, 0), plan.places).reshape([rows, -1])

    def _advance(self, group: Group, states: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Run a group's rounds, and return the results of its padded rows.

        Within a chunk, all is linear in the state S before it. The rows' corrections, which the
        definition multiplies by their keys, are `own - recall @ S`. Everything apart from S is
        computed for all chunks at once.
        """

        def in_chunks(x: Tensor) -> Tensor:
            """[T, heads, width] -> [chunks, heads, length, width]"""
            x = x if group.rows is None else self.take(x, group.rows)
            return self.permute(x.reshape([-1, group.length, *x.shape[1:]]), (0, 2, 1, 3))

        queries, keys, values, betas, log_decays = map(in_chunks, inputs)
        key_columns = self.permute(keys, (0, 1, 3, 2))
        decayed = (log_decays.cumsum(2) if group.masks else log_decays).exp()  # Since S.
        own, recall = betas * values, betas * decayed * keys
        scores, whole_decay = self.product(queries, key_columns), decayed
        if group.masks:
            diagonal, below, *cuts = group.masks
            # The decay from row j to row i. A difference of running sums would lose small ones.
            between = (log_decays * below).cumsum(2).exp() * (diagonal + below)
            links = betas * between * self.product(keys, key_columns)
            inverse = diagonal - links * cuts[0]
            for cut in cuts[1:]:  # Inverts `1 + links` by blocks. Its power series would cancel.
                inverse = inverse - self.product(self.product(inverse, links * cut), inverse)
            own, recall = self.product(inverse, own), self.product(inverse, recall)
            scores, whole_decay = scores * between, decayed[:, :, -1:]
            key_columns = key_columns * between[:, :, -1:]

        parts = own, recall, decayed * queries, scores, whole_decay, key_columns
        counts, results = [one.size for one in group.rounds], []
        by_round = [self.split(x, counts, 0) if len(counts) > 1 else [x] for x in parts]
        state = self.take(states, group.read)
        for (count, slots), *each in zip(group.rounds, *by_round, strict=True):
            own, recall, queries, scores, whole_decay, key_columns = each
            state = state if count == state.shape[0] else state[:count]
            corrections = own - self.product(recall, state)
            results.append(self.product(queries, state) + self.product(scores, corrections))
            state = state * whole_decay + self.product(key_columns, corrections)
            if slots is not None:
                self.put(states, slots, state)
        out = self.permute(self.concat(results, 0) if len(counts) > 1 else results[0], (0, 2, 1, 3))
        return out.reshape([-1, *out.shape[2:]])
