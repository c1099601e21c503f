import re

from fd_backends.contract import Backend, Capabilities, ModelRunner, Probe
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner

PLANTED = {}
CORRECT = set()
"""The names of those that have no fault, on which others are built."""


class WholeGraph(ModelRunner):
    """A plain runner: the suite cannot see that it is made of ops."""

    def __init__(self, inner, family=""):
        self._family = family
        self._inner = inner

    quantizes = True

    @property
    def architectures(self):
        return [name for name in self._inner.architectures if name.startswith(self._family)]

    def load_model(self, spec):
        return self._inner.load_model(spec)

    def free_memory(self):
        return self._inner.free_memory()

    def allocate_cache(self, num_blocks):
        self._inner.allocate_cache(num_blocks)

    def allocate_states(self, num_slots):
        self._inner.allocate_states(num_slots)

    def forward(self, batch):
        return self._inner.forward(batch)

    def read_logits(self, step, edits, rows):
        return self._inner.read_logits(step, edits, rows)

    def sample(self, step, plan):
        self._inner.sample(step, plan)

    def collect(self, step):
        return self._inner.collect(step)

    def close(self):
        self._inner.close()


class Planted(Backend):
    ranks_share_device = True

    def __init__(self, kind, caught_by, features=(), whole_graph=False, family=""):
        name = re.sub(r"(?<=.)([A-Z])", r"-\1", kind.__name__).lower()
        self.name = name + "-whole-graph" * whole_graph + f"-{family}" * bool(family)
        self._family = family
        self.capabilities = Capabilities(
            interface_version=1,
            dtypes=(getattr(kind, "dtype", "float32"),),
            features=frozenset(features),
            buckets=getattr(kind, "buckets", None),
        )
        self.caught_by = caught_by
        self.kind = kind
        self._whole_graph = whole_graph

    def probe(self):
        return Probe(devices=("CPU",))

    def create_runner(self, options):
        if buckets := self.capabilities.buckets:
            return self.kind.runner(self.kind(), options, buckets)
        runner = (
            self.kind(NumpyOps(), options)
            if issubclass(self.kind, OpsRunner)
            else OpsRunner(self.kind(), options)
        )
        return WholeGraph(runner, self._family) if self._whole_graph else runner


def planted(*caught_by, features=(), whole_graph=()):
    """Makes a backend of a subclass of `NumpyOps` or `OpsRunner`.

    With `whole_graph`, it makes a second one, behind a plain runner, which those checks must catch.
    """

    def register(kind):
        backends = [Planted(kind, caught_by, features)]
        if whole_graph:
            backends.append(Planted(kind, whole_graph, features, whole_graph=True))
        PLANTED.update({backend.name: backend for backend in backends})
        return kind

    return register


def correct(kind, *checks, features=(), whole_graph=False):
    """Makes a backend that must pass the checks, so that its subclasses fail by their faults."""
    backend = Planted(kind, checks, features, whole_graph)
    PLANTED[backend.name] = backend
    CORRECT.add(backend.name)
    return backend
