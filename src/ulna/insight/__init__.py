"""Explaining a model in its own terms: whether it runs, where the time goes, and where two results part."""

from ulna.insight.comparison import compare
from ulna.insight.inspection import inspect
from ulna.insight.profiling import profile
from ulna.insight.watching import watch

__all__ = ["compare", "inspect", "profile", "watch"]
