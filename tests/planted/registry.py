import re

from fd_backends.contract import Backend, Capabilities, Probe
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner

PLANTED = {}


class Planted(Backend):
    def __init__(self, kind, caught_by, features):
        self.name = re.sub(r"(?<=.)([A-Z])", r"-\1", kind.__name__).lower()
        self.capabilities = Capabilities(
            interface_version=1, dtypes=("float32",), features=frozenset(features)
        )
        self.caught_by = caught_by
        self._kind = kind

    def probe(self):
        return Probe(devices=("CPU",))

    def create_runner(self, options):
        return (
            self._kind(NumpyOps(), options)
            if issubclass(self._kind, OpsRunner)
            else OpsRunner(self._kind(), options)
        )


def planted(*caught_by, features=()):
    """Makes a backend of a subclass of `NumpyOps` or `OpsRunner`."""

    def register(kind):
        backend = Planted(kind, caught_by, features)
        PLANTED[backend.name] = backend
        return kind

    return register
