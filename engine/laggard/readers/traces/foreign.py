"""Refuses Chrome traces whose processes are not the ranks of a job."""

import re

import numpy as np

from laggard.errors import InputError
from laggard.readers.files import InputFile
from laggard.readers.spans import Kind
from laggard.readers.text.problems import shown
from laggard.readers.traces.classify import classify_plain
from laggard.readers.traces.event_stream import Field
from laggard.readers.traces.events import ABSENT, Events, Mask

_HOROVOD = re.compile(r"NEGOTIATE_[A-Z]+")


def refuse_horovod(file: InputFile, events: Events) -> None:
    if any(map(_HOROVOD.fullmatch, events.distinct_texts(events.fields[:, Field.NAME])[0])):
        raise InputError(
            file.name,
            "is a Horovod timeline, whose processes are tensors and not ranks; "
            "profile each rank with its framework's profiler",
        )


def refuse_unlike_processes(file: InputFile, events: Events, is_span: Mask) -> None:
    """Unnumbered processes pass for ranks only if they are named alike, or all have steps."""
    fields = events.fields
    used = fields[np.unique(events.signature[is_span])]
    labels = fields[events.has_phase("M") & (fields[:, Field.LABEL] != ABSENT)]
    labels = labels[events.apply("process_name".__eq__, labels[:, Field.NAME]) > 0]
    labels = labels[np.isin(labels[:, Field.PID], used[:, Field.PID])]
    names = events.distinct_texts(labels[:, Field.LABEL])[0]
    roles = list({re.sub(r"\d+", "", name): name for name in names}.values())
    is_step = events.apply(lambda n: classify_plain("", n).kind == Kind.STEP, used[:, Field.NAME])
    stepping = used[(is_step > 0) | (used[:, Field.STEP] != ABSENT), Field.PID]
    if len(roles) > 1 and not np.isin(used[:, Field.PID], stepping).all():
        raise InputError(
            file.name,
            f"its processes, such as {shown(roles[0])} and {shown(roles[1])}, do not look like "
            'the ranks of one job; name each rank\'s process like "rank 3"',
        )
