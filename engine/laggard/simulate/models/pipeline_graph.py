"""A pipeline schedule as a dependency graph for the replay engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.graph.replay import Dag, build_dag
from laggard.timeline.schedules import Pass, source_of

FORWARD, BACKWARD, WEIGHT, OPTIMIZER, STALL, TRANSFER = range(6)
_KINDS = {"forward": FORWARD, "backward": BACKWARD, "weight": WEIGHT}


@dataclass(frozen=True)
class PipelineGraph:
    """The arrays describe one step's nodes; `dag` holds that many for each step in turn."""

    dag: Dag
    kind: NDArray[np.int64]
    # For a transfer, its link: link i joins stage i to the next.
    stage: NDArray[np.int64]
    microbatch: NDArray[np.int64]


def build_graph(
    orders: Sequence[Sequence[Pass]], chunks: int, steps: int, host_transfers: bool
) -> PipelineGraph:
    nodes: list[tuple[int, int, int]] = []
    edges: list[tuple[int, int]] = []
    numbers: dict[tuple[int, Pass], int] = {}
    ends = []
    for stage, order in enumerate(orders):
        first = len(nodes)
        numbers |= {(stage, work): first + place for place, work in enumerate(order)}
        nodes += [(_KINDS[work.direction], stage, work.microbatch) for work in order]
        nodes += [(OPTIMIZER, stage, -1), (STALL, stage, -1)]
        edges += pairwise(range(first, len(nodes)))
        ends.append((len(nodes) - 1, first))

    latest_transfer: dict[tuple[int, str], int] = {}
    for (stage, work), receiver in numbers.items():
        source = source_of(stage, work, len(orders), chunks)
        if source is None:
            continue
        sender, transfer = numbers[source], len(nodes)
        nodes.append((TRANSFER, source[0] if work.direction == "forward" else stage, -1))
        edges += [(sender, transfer), (transfer, receiver)]
        ahead = latest_transfer.get((stage, work.direction))
        if ahead is not None and not host_transfers:
            # On the GPU a send queues behind the last one, and so does the kernel launched next.
            edges += [(ahead, transfer), (ahead, sender + 1)]
        latest_transfer[stage, work.direction] = transfer

    # No barrier ends a step: each stage goes on from its own last node.
    offsets = len(nodes) * np.arange(steps).reshape(-1, 1, 1)
    inside = (np.array(edges) + offsets).reshape(-1, 2)
    between = (np.add(ends, [0, len(nodes)]) + offsets[:-1]).reshape(-1, 2)
    source_nodes, target_nodes = np.concatenate([inside, between]).T
    dag = build_dag(len(nodes) * steps, source_nodes.copy(), target_nodes.copy())
    return PipelineGraph(dag, *np.array(nodes).T)
