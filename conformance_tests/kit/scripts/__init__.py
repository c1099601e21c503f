"""Scripted schedules, and playing them on a runner."""
