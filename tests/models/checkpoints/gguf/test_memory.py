"""On every backend, a file's weights take within a tenth of its size."""

import gc

import gguf
import psutil
import pytest

from conformance_tests.kit.models.gguf_files import QUANTIZED_TYPES, gguf_twin, with_whole_groups
from conformance_tests.kit.models.recipes import RECIPES
from fd_backends.contract import MXFP4, ModelSpec, QuantizedFormat, RunnerOptions
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.plugins.selection import choose_backend
from fd_backends.runner import OpsRunner
from tests.levels import CI, FULL_GPU
from tests.ops.paddle.pretended_chips import emulated


@pytest.fixture(scope="module")
def files(models):
    model = models[with_whole_groups(RECIPES["llama"])]
    return {kind: gguf_twin(model, [kind]) for kind in QUANTIZED_TYPES}


def bytes_in(handle):
    """Those of the NumPy, torch or Paddle tensors that a weight's handle consists of."""
    if isinstance(handle, tuple):
        return sum(map(bytes_in, handle))
    if hasattr(handle, "element_size"):
        return int(handle.numel()) * handle.element_size()
    return getattr(handle, "nbytes", 0)


def new_runner(name, plugins):
    options = RunnerOptions(dtype="float32", models=plugins.models)
    if name in ("xpu", "metax", "gpu-paddle"):
        return OpsRunner(emulated(name), options)
    return choose_backend(plugins, name, emulate=name == "gpu")[0].create_runner(options)


@pytest.mark.parametrize(
    "name",
    [
        "numpy",
        "torch-cpu",
        pytest.param("xpu", marks=CI),
        pytest.param("metax", marks=CI),
        pytest.param("gpu-paddle", marks=CI),
        pytest.param("gpu", marks=FULL_GPU),
    ],
)
def test_tensors_of_each_type(plugins, files, name):
    ratios = {}
    for kind, model in files.items():
        runner = new_runner(name, plugins)
        runner.load_model(ModelSpec(folder=model.folder, config=model.config))
        stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(model.folder).tensors)
        ratios[kind] = bytes_in((*runner._weights.handles.values(),)) / stored
        runner.close()
    assert ratios == pytest.approx(dict.fromkeys(files, 1), rel=0.1)


@CI
@pytest.mark.parametrize("kind", QUANTIZED_TYPES)
def test_resident_memory_of_each_type_on_cpu(plugins, kind):
    """Its handles are opaque, and its memory grows by huge pages, so many weights are loaded."""
    runner = plugins.backends["cpu"].create_runner(RunnerOptions(dtype="float32"))
    format = MXFP4 if kind == "MXFP4" else QuantizedFormat.of_gguf(kind.lower())
    source = random_quantized("linear", (256, 4096), format)
    size, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    gc.collect()
    before = psutil.Process().memory_info().rss
    held = [runner.ops.load_quantized(source) for _ in range(128)]
    grown = psutil.Process().memory_info().rss - before
    runner.close()
    assert grown / len(held) == pytest.approx(256 * 4096 // size * num_bytes, rel=0.1)
