"""A backend that implements `ModelRunner` itself, and imports nothing of ours but the contract."""

from typing import Any

from fd_backends import contract


class TransformersBackend(contract.Backend):
    """The `transformers` backend, which runs that library's own models on the CPU."""

    name = "transformers"
    capabilities = contract.Capabilities(interface_version=1, dtypes=("float32",))

    def probe(self) -> contract.Probe:
        return contract.Probe(devices=("CPU",))

    def create_runner(self, options: contract.RunnerOptions) -> contract.ModelRunner[Any]:
        from fd_backends_transformers.runner import TransformersRunner

        return TransformersRunner()


@contract.hookimpl
def fd_backends_get_backends() -> list[contract.Backend]:
    """Register the backend."""
    return [TransformersBackend()]
