from dataclasses import replace

import numpy as np

from fd_backends.contract import LogitEdits, TokenMasks
from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import planted


@planted("ops.draw[greedy]", "runner.sampling[greedy]")
class TiesGoToTheHighestId(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        ids, processed = super().draw(logits, settings, keep_processed)
        last = settings.vocab_limit - 1 - logits[:, : settings.vocab_limit][:, ::-1].argmax(axis=1)
        return np.where(settings.temperatures == 0, last, ids).astype(np.int32), processed


@planted("ops.draw[greedy]", "runner.sampling[greedy]")
class GreedyIsATinyTemperature(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        temperatures = np.maximum(settings.temperatures, np.float32(1e-5))
        return super().draw(logits, replace(settings, temperatures=temperatures), keep_processed)


@planted("ops.draw[filters]", "runner.sampling[filters]")
class TopKOfZeroKeepsOne(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        top_k = np.maximum(settings.top_k, 1) if settings.top_k.any() else settings.top_k
        return super().draw(logits, replace(settings, top_k=top_k), keep_processed)


@planted("ops.draw[filters]", "runner.sampling[filters]")
class TopPBeforeTopK(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        ones = np.ones_like(settings.top_p)
        _, kept = super().draw(logits, replace(settings, top_k=0 * settings.top_k), True)
        return super().draw(kept, replace(settings, top_p=ones, temperatures=ones), keep_processed)


@planted("ops.draw[padding]", "runner.sampling[padding]")
class PaddedIdsAreDrawn(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        return super().draw(logits, replace(settings, vocab_limit=logits.shape[1]), keep_processed)


@planted("runner.sampling[draws]", "engine.seeds")
class OwnRandomGenerator(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        uniforms = np.random.default_rng(0).random(len(logits), np.float32)
        return super().draw(logits, replace(settings, uniforms=uniforms), keep_processed)


@planted("ops.draw[draws]", "runner.sampling_wide_vocabulary")
class RunningFloat32Sum(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        _, kept = super().draw(logits, settings, True)
        mass = np.cumsum(np.exp(kept - kept.max(axis=1, keepdims=True)), axis=1)
        ids = (mass > settings.uniforms[:, None] * mass[:, -1:]).argmax(axis=1)
        return ids.astype(np.int32), kept


@planted("ops.draw[failures]", "runner.sampling[failures]")
class FailedRowDrawsZero(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        ids, processed = super().draw(logits, settings, keep_processed)
        return np.maximum(ids, 0), processed


@planted("ops.edit_logits[penalties]", "runner.sampling[penalties]", "engine.penalties")
class PenaltiesDoNothing(NumpyOps):
    def edit_logits(self, logits, edits):
        return super().edit_logits(logits, replace(edits, penalties=None))


@planted("ops.edit_logits[penalties]", "runner.sampling[penalties]", "engine.penalties")
class PenaltiesAppliedTwice(NumpyOps):
    def edit_logits(self, logits, edits):
        edited = super().edit_logits(logits, edits)
        return super().edit_logits(edited, LogitEdits(penalties=edits.penalties))


@planted("ops.edit_logits[penalties]", "runner.sampling[penalties]", "engine.penalties")
class PresenceCountsThePrompt(NumpyOps):
    def edit_logits(self, logits, edits):
        if penalties := edits.penalties:
            history = replace(penalties.history, values=penalties.history.values + np.float32(1e-9))
            edits = replace(edits, penalties=replace(penalties, history=history))
        return super().edit_logits(logits, edits)


@planted("ops.edit_logits[masks]", "runner.sampling[masks]", "engine.six_kinds_beside_plain_rows")
class MasksLandOnTheFirstRows(NumpyOps):
    def edit_logits(self, logits, edits):
        masks = edits.masks and replace(edits.masks, rows=np.arange(len(edits.masks.rows)))
        return super().edit_logits(logits, replace(edits, masks=masks))


@planted("runner.sampling[masks]", "engine.six_kinds_beside_plain_rows")
class PlainRowsGetAZeroMask(NumpyOps):
    def edit_logits(self, logits, edits):
        if masks := edits.masks:
            words = np.zeros((len(logits), masks.words.shape[1]), np.int32)
            words[masks.rows] = masks.words
            edits = replace(edits, masks=TokenMasks(rows=np.arange(len(logits)), words=words))
        return super().edit_logits(logits, edits)


@planted("ops.edit_logits[masks]", "runner.read_logits")
class LastMaskWordSkipped(NumpyOps):
    def edit_logits(self, logits, edits):
        if masks := edits.masks:
            words = masks.words.copy()
            words[:, logits.shape[1] // 32 :] = -1
            edits = replace(edits, masks=replace(masks, words=words))
        return super().edit_logits(logits, edits)


@planted("ops.edit_logits[masks]", "runner.sampling[masks]")
class SignBitOfMaskLost(NumpyOps):
    def edit_logits(self, logits, edits):
        masks = edits.masks and replace(edits.masks, words=edits.masks.words & 0x7FFFFFFF)
        return super().edit_logits(logits, replace(edits, masks=masks))


@planted("ops.edit_logits[masks]", "runner.raw_and_processed_scores", "runner.read_logits")
class EditsInPlace(NumpyOps):
    def edit_logits(self, logits, edits):
        logits[:] = super().edit_logits(logits, edits)
        return logits


@planted("ops.logprobs[331]", "runner.sampling[masks]")
class EntropyOfMaskedTokensIsNan(NumpyOps):
    def logprobs(self, logits, ids, query):
        scores = super().logprobs(logits, ids, query)
        return scores._replace(entropy=scores.entropy + (0 * logits).sum(axis=1))


@planted("ops.logprobs[331]", "runner.span_query[top_k=0]")
class TopKOfZeroIsOff(NumpyOps):
    def logprobs(self, logits, ids, query):
        if query.width == 0:
            ids = np.full_like(ids, -1)
        return super().logprobs(logits, ids, query)


@planted("ops.logprobs[331]", "runner.one_sequence")
class RanksFromZero(NumpyOps):
    def logprobs(self, logits, ids, query):
        scores = super().logprobs(logits, ids, query)
        return scores._replace(ranks=scores.ranks - 1)


@planted("ops.draw[draws]", "runner.sampling[draws]")
class TemperatureInFloat16(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        temperatures = settings.temperatures.astype(np.float16).astype(np.float32)
        return super().draw(logits, replace(settings, temperatures=temperatures), keep_processed)


@planted("runner.sampling[draws]")
class UniformsRestartEvery32Rows(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        uniforms = settings.uniforms[np.arange(len(logits)) % 32]
        return super().draw(logits, replace(settings, uniforms=uniforms), keep_processed)
