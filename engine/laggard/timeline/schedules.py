"""The order in which each pipeline stage runs its passes."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from laggard.errors import UsageError


class Pass(NamedTuple):
    """One microbatch through one model chunk. `weight` is the deferred half of a split backward."""

    direction: Literal["forward", "backward", "weight"]
    microbatch: int
    chunk: int = 0


def default_warmup(stages: int, chunks: int) -> list[int]:
    """Forwards that each stage runs before its first backward, as Megatron-LM chooses them."""
    if chunks == 1:
        return [stages - stage for stage in range(stages)]
    return [2 * (stages - stage - 1) + (chunks - 1) * stages + 1 for stage in range(stages)]


def alternating(stages: int, microbatches: int, chunks: int, warmup: int) -> list[Pass]:
    """1F1B: `warmup` forwards, then a backward and a forward in turn."""
    rounds = [
        (microbatch, chunk)
        for first in range(0, microbatches, stages)
        for chunk in range(chunks)
        for microbatch in range(first, min(first + stages, microbatches))
    ]
    forwards = [Pass("forward", microbatch, chunk) for microbatch, chunk in rounds]
    order = forwards[:warmup]
    for done, (microbatch, chunk) in enumerate(rounds):
        order.append(Pass("backward", microbatch, chunks - 1 - chunk))
        order += forwards[warmup + done : warmup + done + 1]
    return order


def source_of(stage: int, work: Pass, stages: int, chunks: int) -> tuple[int, Pass] | None:
    """The pass on a neighbouring stage whose output `work` receives, if any."""
    position = work.chunk * stages + stage + (-1 if work.direction == "forward" else 1)
    if work.direction == "weight" or not 0 <= position < stages * chunks:
        return None
    return position % stages, work._replace(chunk=position // stages)


def in_causal_order(orders: Sequence[Sequence[Pass]], chunks: int) -> Iterator[tuple[int, Pass]]:
    """Every stage's passes, merged so that each comes after the pass it receives from."""
    stages = len(orders)
    done: set[tuple[int, Pass] | None] = {None}
    cursors = [0] * stages
    while any(cursor < len(order) for cursor, order in zip(cursors, orders, strict=True)):
        before = len(done)
        for stage, order in enumerate(orders):
            while cursors[stage] < len(order):
                work = order[cursors[stage]]
                if source_of(stage, work, stages, chunks) not in done:
                    break
                done.add((stage, work))
                cursors[stage] += 1
                yield stage, work
        if len(done) == before:
            raise UsageError("this schedule deadlocks: a stage warms up less than the next one")


def with_deferred_weights(order: Sequence[Pass], stage: int) -> list[Pass]:
    """Zero-bubble (ZB-H1): stage s runs each weight pass s backwards late, to fill its drain."""
    split: list[Pass] = []
    deferred: deque[Pass] = deque()
    for work in order:
        split.append(work)
        if work.direction == "backward":
            deferred.append(work._replace(direction="weight"))
            if len(deferred) > stage:
                split.append(deferred.popleft())
    return [*split, *deferred]


def peak_activations(order: Sequence[Pass], chunks: int) -> float:
    """The most microbatches whose activations, for the whole stage, are held at once."""
    frees = "weight" if order[-1].direction == "weight" else "backward"
    changes = ((work.direction == "forward") - (work.direction == frees) for work in order)
    return max(accumulate(changes)) / chunks
