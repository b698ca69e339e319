"""The code that runs inside a training job.

It needs Python 3.10 and the standard library only. Its imports are relative, because `laggard run`
carries it into jobs under another name.
"""

from .recorder import Recorder

__all__ = ["Recorder"]
