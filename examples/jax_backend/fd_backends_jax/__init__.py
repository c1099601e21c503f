"""The `jax` backend: a chip with static shapes, played by XLA. It imports JAX only when asked."""

import os
from pathlib import Path
from typing import Any

from fd_backends import contract

BUCKETS = contract.Buckets(tokens=(1, 16, 64, 256), logits=(1, 16, 64))


class JaxBackend(contract.Backend):
    """Runs on JAX's default devices, and compiles each step's shapes during warm-up."""

    name = "jax"
    capabilities = contract.Capabilities(
        interface_version=1,
        dtypes=("float32", "bfloat16"),
        features=frozenset({"overlap", "weight_update"}),
        buckets=BUCKETS,
    )

    def probe(self) -> contract.Probe:
        try:
            import jax

            return contract.Probe(devices=tuple(one.device_kind for one in jax.local_devices()))
        except (ImportError, RuntimeError) as error:
            return contract.Probe(reason=str(error), remedy="pip install jax")

    def create_runner(self, options: contract.RunnerOptions) -> contract.ModelRunner[Any]:
        import jax

        from fd_backends.runner import StaticRunner
        from fd_backends_jax.ops import JaxOps

        if jax.config.jax_compilation_cache_dir is None:
            caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            jax.config.update("jax_compilation_cache_dir", str(caches / "fd-backends" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # Keep the small ones.
        ops = JaxOps(jax.local_devices()[options.device], options.dtype)
        return StaticRunner(ops, options, BUCKETS)


@contract.hookimpl
def fd_backends_get_backends() -> list[contract.Backend]:
    """Register the backend."""
    return [JaxBackend()]
