"""An always-on step recorder for training loops. It needs only the standard library."""

from laggard.recorder.recorder import Recorder

__all__ = ["Recorder"]
