"""Collects what a machine with no network needs: `python -m tools.offline_kit`."""
