"""The option that compiles preprocessing into a model."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, get_args

import click

import ulna
from ulna.cli.images import Imaging, asking_for_scaling
from ulna.graph.fitting import Colours

frame_option = click.option(
    "--frame",
    type=click.Choice(get_args(Colours), case_sensitive=False),
    help="Make the model take uint8 frames of any size, and prepare them as the options for images say.",
)


def taking_frames(source: Any, frame: Colours, imaging: Imaging, **settings: Any) -> ulna.Graph:
    options = {name: value for name, value in asdict(imaging).items() if name not in ("crop", "letterbox", "stretch")}
    with asking_for_scaling():
        return ulna.preprocess(source, frame, fit=imaging.fit, **options, **settings)
