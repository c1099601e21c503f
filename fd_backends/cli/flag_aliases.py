"""The ways in which vLLM's and FastDeploy's command lines write flags that `serve` has."""

from __future__ import annotations

from typing import Any, Final

from typer.core import TyperCommand

_ALIASES: Final = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "--disable-log-requests": "--no-enable-log-requests",
}
_LISTS: Final = ("--served-model-name", "--api-key")


def resolve_aliases(words: list[str]) -> list[str]:
    """Rewrite a command line in vLLM's or FastDeploy's format into the flags that `serve` has.

    A flag that takes a list gets all the words up to the next flag, unless one of them must be the
    model.
    """
    has_model = any(word.partition("=")[0] == "--model" for word in words) or (
        bool(words) and not words[0].startswith("-")
    )
    resolved: list[str] = []
    listing = None
    for word in words:
        if resolved and resolved[-1] in _LISTS:  # Its first value may look like a flag.
            resolved.append(word)
        elif word.startswith("-"):
            flag, equals, value = word.partition("=")
            flag = _ALIASES.get(flag := flag.replace("_", "-"), flag)
            listing = flag if has_model and flag in _LISTS and not equals else None
            resolved.append(flag + equals + value)
        else:
            resolved += [listing, word] if listing else [word]
    return resolved


class AliasedCommand(TyperCommand):
    """A command that also accepts the flags as vLLM and FastDeploy write them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Resolve the aliases, and then parse the words as usual."""
        return super().parse_args(ctx, resolve_aliases(args))
