"""Drives each engine that is compared. A module imports its engine only when that is started."""
