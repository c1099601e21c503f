"""A profile as one HTML page that loads nothing else, with a roofline plot for each step."""

from __future__ import annotations

from importlib import resources

import jinja2

from fd_backends.workbench.results import COLUMNS, TEXT_COLUMNS, Profile
from fd_backends.workbench.roofline import Roofline


def to_html(profile: Profile) -> str:
    """Render a profile as one HTML page."""
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    ceilings = profile.ceilings
    return environment.from_string(source).render(
        profile=profile,
        columns=COLUMNS,
        text_columns=TEXT_COLUMNS,
        steps=[(step, ceilings and Roofline(step.ops, ceilings)) for step in profile.steps],
    )
