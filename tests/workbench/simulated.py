"""A device with known speeds that runs behind its host, on a clock that only it moves."""

from collections import OrderedDict

from fd_backends.kernels.op_table import OPS
from fd_backends.ops import NumpyOps

BANDWIDTH, CACHE_BANDWIDTH, FLOPS, INTEGER_OPS = 1e8, 1e9, 1e9, 4e9
CACHE_BYTES = 1 << 20
SMALL_OP, BARRIER = 1e-3, 2e-4


class Clock:
    """The host's time. Work that is queued shows in it only when the host waits."""

    def __init__(self):
        self.now, self.queued = 0.0, 0.0
        self.slowdown, self.growth_per_op = 1.0, 1.0
        self.cached = OrderedDict()

    def queue(self, seconds):
        self.slowdown *= self.growth_per_op
        self.queued += seconds * self.slowdown

    def wait(self):
        self.now, self.queued = self.now + self.queued + BARRIER, 0.0

    def read(self, array):
        """Return the time of reading an array through a cache that drops the oldest."""
        was_cached = self.cached.pop(id(array), None) is not None
        self.cached[id(array)] = array
        while sum(one.nbytes for one in self.cached.values()) > CACHE_BYTES:
            self.cached.popitem(last=False)
        return array.nbytes / (CACHE_BANDWIDTH if was_cached else BANDWIDTH)


def device_on(clock):
    """Make the class of its ops. Products take their roofline's time, and other ops 1 ms."""

    class Simulated(NumpyOps):
        def download(self, tensors):
            clock.wait()
            return super().download(tensors)

        def wait_for_device(self, results):
            clock.wait()

        def linear(self, x, weight):
            flops = 2 * len(x) * weight.values.size
            clock.queue(max(clock.read(weight.values), flops / FLOPS))
            return super().linear(x, weight)

        def quantized_linear(self, x, weight):
            flops = 2 * x.size * len(weight.codes)
            clock.queue(max(clock.read(weight.codes), flops / INTEGER_OPS))
            return super().quantized_linear(x, weight)

    def slowed(op):
        def method(self, *args):
            clock.queue(SMALL_OP)
            return getattr(NumpyOps, op)(self, *args)

        return method

    for op, entry in OPS.items():
        if entry.cost and op not in (
            *vars(Simulated),
            "logits",
            "quantized_logits",
            "rope_attention",
        ):
            setattr(Simulated, op, slowed(op))
    return Simulated
