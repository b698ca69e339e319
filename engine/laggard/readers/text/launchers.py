"""The labels that launchers put before each line of a process's output."""

import dataclasses
import re

from laggard.readers.text.lines import TextBlock

# srun -l, torchrun --tee, mpirun --tag-output and pdsh. One can stand inside another.
_LABELS = (
    r"(?m)^(?: *\d{1,7}: |\[[A-Za-z_]+\d{1,7}\]: ?|\[\w+,\d+\]<std(?:out|err)>: ?"
    r"|[A-Za-z][\w.-]{0,255}: )+"
)


def without_labels(text: str) -> str:
    return re.sub(_LABELS, "", text)


def block_without_labels(block: TextBlock) -> TextBlock:
    return dataclasses.replace(block, data=re.sub(_LABELS.encode(), b"", block.data))
