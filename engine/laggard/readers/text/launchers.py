"""The labels that launchers put before each line of a process's output."""

import dataclasses
import re

from laggard.readers.text.lines import TextBlock

# srun -l, torchrun --tee, mpirun --tag-output and pdsh. One can stand inside another. In a
# heterogeneous job, srun may put the component first, as in "P1 3: ".
_LABELS = (
    r"(?m)^(?:(?:P\d{1,4} )? *\d{1,7}: |\[[A-Za-z_]+\d{1,7}\]: ?|\[\w+,\d+\]<std(?:out|err)>: ?"
    r"|[A-Za-z][\w.-]{0,255}: )+"
)
_TIME = r"(?m)^\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} [ \d]\d )\d\d:\d\d:\d\d\S{0,20} "


def without_labels(text: str) -> str:
    return re.sub(_LABELS, "", text)


def without_labels_or_times(text: str) -> str:
    """For output that has no use for the time that `kubectl logs --timestamps` or `ts` adds."""
    return without_labels(re.sub(_TIME, "", without_labels(text)))


def is_labelled(text: str, line: int) -> bool:
    """Whether that line of `text`, counted from 1, starts with a label."""
    return re.match(_LABELS, text.split("\n", line)[line - 1]) is not None


def block_without_labels(block: TextBlock) -> TextBlock:
    return dataclasses.replace(block, data=re.sub(_LABELS.encode(), b"", block.data))
