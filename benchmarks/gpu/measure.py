"""The process of one measuring stage. The script starts it with STAGE FOLDER SCRATCH."""

from __future__ import annotations

import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Final

from benchmarks.gpu.results import Results
from benchmarks.gpu.workloads import FULL, REHEARSAL

# Each takes the workload, a folder for models, and the results. A stage imports only its own.
_FUNCTIONS: Final = {
    "ceilings": "ours:ceilings",
    "plain": "ours:plain",
    "variants": "ours:variants",
    "experts": "ours:experts",
    "recurrent": "ours:recurrent",
    "quantized": "ours:quantized",
    "tiles": "tile_sweep:sweep",
    "cpu": "cpu_threads:scaling",
    "jax": "static_shapes:figures",
    "transformers": "peers:transformers_figures",
    "vllm-small": "peers:vllm_batch",
    "vllm-large": "peers:vllm_one_sequence",
}


def main(stage: str, folder: str, scratch: str) -> None:
    """Run one measuring stage, and record its traceback if it fails."""
    results = Results(Path(folder))
    work = REHEARSAL if results.read()["emulated"] else FULL
    try:
        pkgutil.resolve_name(f"benchmarks.gpu.{_FUNCTIONS[stage]}")(work, Path(scratch), results)
    except Exception:
        results.set_outcome(stage, "failed", traceback.format_exc().strip())
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
