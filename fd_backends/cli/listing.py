"""`fd-backends list`."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from fd_backends.cli.terminal import console, write_json
from fd_backends.contract import Backend
from fd_backends.plugins import discover
from fd_backends.plugins.selection import probe
from fd_backends.support.safe_output import harmless


def list_backends(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the backends, their devices, and why one is unavailable."""
    from rich.table import Table

    plugins = discover()
    backends = [_describe(backend) for backend in plugins.backends.values()]
    if as_json:
        failures = [
            {"plugin": failure.plugin, "cause": failure.cause} for failure in plugins.failures
        ]
        return write_json(
            {
                "backends": backends,
                "sampling_hooks": [*plugins.sampling_hooks],
                "models": [*plugins.models],
                "failures": failures,
            }
        )
    table = Table("Backend", "Devices", "Types", "Features")
    for entry in backends:
        devices = "\n".join(entry["devices"]) or "unavailable"
        table.add_row(
            *map(
                harmless,
                (entry["name"], devices, ", ".join(entry["dtypes"]), ", ".join(entry["features"])),
            )
        )
    screen = console()
    screen.print(table)
    for entry in backends:  # Outside the table and never wrapped, so that a command can be copied.
        if not entry["available"]:
            screen.print(harmless(f"{entry['name']}: {entry['reason']}"), soft_wrap=True)
            if entry["remedy"]:
                screen.print(harmless(f"    {entry['remedy']}"), soft_wrap=True)
    screen.print(harmless(f"Sampling hooks: {', '.join(plugins.sampling_hooks)}"), soft_wrap=True)
    screen.print(harmless(f"Models: {', '.join(plugins.models)}"), soft_wrap=True)
    for failure in plugins.failures:
        screen.print(harmless(f"Not loaded: {failure}"), style="red", soft_wrap=True)
    return None


def _describe(backend: Backend) -> dict[str, Any]:
    found = probe(backend)
    return {
        "name": backend.name,
        "available": bool(found.devices),
        "devices": found.devices,
        "reason": found.reason,
        "remedy": found.remedy,
        "dtypes": backend.capabilities.dtypes,
        "features": sorted(backend.capabilities.features),
        "block_sizes": backend.block_sizes,
        "interface_version": backend.capabilities.interface_version,
    }
