"""What tests share: writers of model files, the table of operator cases, and stand-ins."""

from pathlib import Path

import ulna

ROOT = Path(__file__).parents[2]
REFUSALS = (ulna.ModelError, ulna.UnsupportedError, ulna.InputError)
"""What a damaged model may raise. An `InternalError` is a fault, whatever the model."""
