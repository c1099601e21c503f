"""`top_k` and `top_p` on Paddle: the definition's tokens, in few operators and with few sorts."""

import numpy as np
import paddle
import pytest

from fd_backends.contract import DrawSettings
from fd_backends.ops import NumpyOps, PaddleOps

VIEWS = {"reshape", "flatten", "unsqueeze", "squeeze"}
OPERATORS_BEFORE_CUT_OFFS = 99


def settings(rows, limit, **given):
    usual = {"temperatures": 1, "min_p": 0, "top_k": 0, "top_p": 1}
    usual["uniforms"] = np.random.default_rng(rows).random(rows)
    columns = {
        name: np.resize(value, rows).astype(np.int32 if name == "top_k" else np.float32)
        for name, value in (usual | given).items()
    }
    return DrawSettings(vocab_limit=limit, **columns)


def draw(ops, logits, asked, keep_processed=True):
    results = ops.draw(*ops.upload([logits]), asked, keep_processed)
    return ops.download([one for one in results if one is not None])()


@pytest.mark.parametrize("step", [0, 0.5], ids=["distinct", "many ties"])
def test_every_mix_of_filters_keeps_and_draws_the_definitions_tokens(step):
    """The cut-offs fall among the best tokens, at their end, in later chunks and past a ban."""
    random, rows = np.random.default_rng(0), 3 * 4 * 7 * 5
    logits = random.standard_normal((rows, 1500)) * random.choice([0.3, 2, 6], (rows, 1))
    logits = (np.round(logits / step) * step if step else logits).astype(np.float32)
    logits[::11, 90:] = logits[5::13, 700:] = -np.inf
    asked = settings(
        rows,
        1400,
        temperatures=[1, 0.7, 0],
        min_p=[0, 0, 0, 0.013],
        top_k=[0, 1, 20, 128, 129, 256, 900],
        top_p=[1, 0.107, 0.613, 0.907, 0.993],
    )
    actual, expected = (
        draw(ops, logits, asked) for ops in (PaddleOps("cpu", "float32"), NumpyOps())
    )
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-6)


@pytest.mark.parametrize("flat_rows", [0, 3])
def test_top_p_takes_half_the_operators_and_sorts_only_rows_that_need_it(
    monkeypatch, kernels_of, flat_rows
):
    logits = 6 * np.random.default_rng(0).standard_normal((16, 5000), np.float32)
    logits[:flat_rows] /= 20
    ops, asked, sorted_rows = PaddleOps("cpu", "float32"), settings(16, 4990, top_p=0.9), []
    draw(ops, logits, asked)  # It uploads the constants.
    argsort = paddle._C_ops.argsort
    monkeypatch.setattr(
        paddle._C_ops, "argsort", lambda x, *args: sorted_rows.append(len(x)) or argsort(x, *args)
    )
    [x] = ops.upload([logits])
    launched = [name for name, _ in kernels_of(lambda: ops.draw(x, asked, False))]
    # On the host, each upload shows as `empty`.
    operators = [name for name in launched if name.rstrip("_") not in {*VIEWS, "empty"}]
    assert 20 < len(operators) <= OPERATORS_BEFORE_CUT_OFFS / 2
    assert sum(sorted_rows) == flat_rows


def test_the_step_whose_memory_is_measured_sorts_every_row(kernels_of):
    ops, asked = PaddleOps("cpu", "float32"), settings(2, 300, top_p=0.5)
    [x] = ops.upload([np.array([30 * np.arange(300), [np.nan] * 300], np.float32)])
    ops._device.is_host, ops._device.peak_memory = False, lambda run: len(run())

    def step():
        return ops.draw(x, asked, False)[0]

    assert "argsort" in dict(kernels_of(lambda: ops.peak_memory(step)))
    assert "argsort" not in dict(kernels_of(step))
