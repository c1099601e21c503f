"""The reference's choice of experts, and the rows in which rounding cannot change that choice."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from conformance_tests.kit.tolerances import ROUTER_MARGINS


class Routing(NamedTuple):
    """What a model's routers did with one sequence."""

    ids: NDArray[Any]
    """[tokens, sparse layers, top_k], with each row's experts in rising order."""
    margins: NDArray[Any]
    """[tokens, layers]. How far the last that was chosen lies above the first that was not, of
    experts or of groups, as a share of the spread of their scores. A dense layer has infinity."""

    def clear_rows(self, dtype: str) -> NDArray[np.bool_]:
        """The rows that every correct implementation in this type routes as the reference does.

        Another choice in any layer but the last changes keys and values, and so all later rows.
        """
        near = self.margins < ROUTER_MARGINS[dtype]
        return ~(np.logical_or.accumulate(near[:, :-1].any(axis=1)) | near[:, -1])


class _Choices(TorchFunctionMode):
    """Watches `topk`, with which every family's router chooses its groups and then its experts."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self.ids: dict[int, NDArray[Any]] = {}
        self.margins: list[NDArray[Any]] = []

    def start_layer(self, *_: Any) -> None:
        """Count the choices that follow as those of the next layer."""
        self.margins.append(np.full(self._tokens, np.inf))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk) and args[0].ndim == 2:
            scores, chosen = args[0].double().numpy(), result[1].numpy()
            self.ids[len(self.margins)] = np.sort(chosen)
            if (count := chosen.shape[1]) < scores.shape[1]:
                falling = -np.sort(-scores)
                spread = scores.std(axis=1, where=np.isfinite(scores))
                margins = (falling[:, count - 1] - falling[:, count]) / (spread + 1e-30)
                np.minimum(self.margins[-1], margins, out=self.margins[-1])
        return result


def reference_routing(model: Any, tokens: Sequence[int]) -> Routing:
    """Run a transformers model over a sequence, and note what its routers choose."""
    choices = _Choices(len(tokens))
    with contextlib.ExitStack() as stack, torch.no_grad(), choices:
        for layer in model.model.layers:
            stack.enter_context(layer.register_forward_pre_hook(choices.start_layer))
        model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1)
    return Routing(np.stack([*choices.ids.values()], 1), np.stack(choices.margins, 1))
