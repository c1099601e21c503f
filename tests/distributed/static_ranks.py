"""The backend "static-ranks": `torch-cpu` with buckets. Each rank refuses a new shape itself."""

import dataclasses

from fd_backends.contract import Buckets, hookimpl
from fd_backends.ops import TorchOps
from fd_backends.ops.plugin import TorchCpuBackend
from tests.runner.strict import StrictRunner

BUCKETS = Buckets(tokens=(4, 16, 64), logits=(2, 16))


class WatchingOps(TorchOps):
    is_warm = False

    def compile(self, function):
        seen = set()

        def compiled(weights, caches, inputs):
            shapes = tuple(getattr(one, "shape", None) for one in inputs)
            assert not self.is_warm or shapes in seen, f"warm-up did not see {shapes}"
            seen.add(shapes)
            return function(weights, caches, inputs)

        return compiled


class StaticRanks(TorchCpuBackend):
    name = "static-ranks"
    capabilities = dataclasses.replace(TorchCpuBackend.capabilities, buckets=BUCKETS)

    def create_runner(self, options):
        return StrictRunner(WatchingOps("cpu", options.dtype), options, BUCKETS)


@hookimpl
def fd_backends_get_backends():
    return [StaticRanks()]
