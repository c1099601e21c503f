"""Finding plugins through entry points, and choosing a backend."""

from fd_backends.plugins.discovery import PluginFailure, Plugins, discover

__all__ = ["PluginFailure", "Plugins", "discover"]
