"""What tests share: writers of model files, the table of operator cases, and stand-ins."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
