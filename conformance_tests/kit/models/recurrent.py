"""Turning a check on the backend's usual tiny model into one on a model with recurrent state."""

from __future__ import annotations

import dataclasses

import pytest

from conformance_tests.kit.subject import Subject


def with_state(subject: Subject) -> Subject:
    """The subject, with a recurrent family's recipe. The check skips if the backend lacks that."""
    recipe = subject.family("qwen3.5")
    if recipe.architecture not in subject.architectures:
        pytest.skip(f"the backend's architectures lack {recipe.architecture}")
    changed = dataclasses.replace(subject)
    changed.recipe = subject.aimed(recipe)
    return changed
