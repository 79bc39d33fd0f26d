"""Kaggle: `nbkit kaggle` writes what the official client pushes, and `train` runs it there."""

from nbkit.kaggle.mounts import locate
from nbkit.kaggle.notebook_run import train

__all__ = ["locate", "train"]
