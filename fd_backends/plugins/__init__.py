"""Finding plugins through entry points, and choosing a backend."""

from fd_backends.plugins.discovery import PluginFailure, Plugins, discover
from fd_backends.plugins.selection import choose_backend, probe

__all__ = ["PluginFailure", "Plugins", "choose_backend", "discover", "probe"]
