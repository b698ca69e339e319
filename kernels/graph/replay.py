"""Replays a dependency graph: each node starts as soon as all its predecessors have ended.

    finish[v] = duration[v] + max(0, finish[u] + lag for every edge u -> v)

Operations that start together depend on one node of no duration, which depends on the
predecessors of them all.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laggard.kernels.compiler import kernel
from laggard.kernels.threads import run_parallel

Floats = NDArray[np.float64]
Indices = NDArray[np.int32]

# Scenarios in one pass. They are the inner, vectorised loop.
_LANES = 64


class CycleError(ValueError):
    """The dependencies contradict each other."""


class Dag(NamedTuple):
    """A graph laid out in dependency order. Position `i` holds node `order[i]`."""

    order: Indices
    # The edges into position i are first_edge[i]:first_edge[i + 1].
    first_edge: Indices
    # The position that each edge comes from.
    source: Indices
    lag: Floats


class Taps(NamedTuple):
    """Node v adds `weight[v] * finish[v]` to the output `slot[v]`, unless that is -1."""

    slot: Indices
    weight: Floats
    slots: int


def build_dag(nodes: int, source: ArrayLike, target: ArrayLike, lag: ArrayLike = 0.0) -> Dag:
    """Order the graph whose edges run from `source[e]` to `target[e]`."""
    sources, targets = np.asarray(source, np.int32), np.asarray(target, np.int32)
    order = _dependency_order(nodes, sources, targets)
    if len(order) < nodes:
        raise CycleError(f"{nodes - len(order)} operations wait for each other")
    lags = np.ascontiguousarray(np.broadcast_to(np.asarray(lag, np.float64), sources.shape))
    return Dag(order, *_incoming_edges(order, sources, targets, lags.copy()))


def finish_times(dag: Dag, durations: Floats) -> Floats:
    """When each node ends. `durations` is [node] or, for many scenarios, [node, scenario]."""
    table = np.ascontiguousarray(durations, np.float64).reshape(len(dag.order), -1)
    return _finish_times(*dag, table).reshape(durations.shape)


def replay_mixtures(
    dag: Dag, taps: Taps, base: Floats, other: Floats, label: Indices, chosen: NDArray[np.bool_]
) -> Floats:
    """Replay scenarios that each swap some nodes' durations, giving [scenario, tap slot].

    In scenario s, node v takes `other[v]` if `chosen[s, label[v]]`, and `base[v]` if not.
    """
    register, registers = _assign_registers(dag.first_edge, dag.source)
    order = dag.order
    nodes = (base[order], other[order], label[order], taps.slot[order], taps.weight[order])
    source = register[dag.source]

    def replay(first: int) -> Floats:
        lanes = np.ascontiguousarray(chosen[first : first + _LANES].T)
        graph = (dag.first_edge, source, dag.lag, register, registers)
        return _replay_lanes(*graph, *nodes, taps.slots, lanes).T

    return np.concatenate(run_parallel(replay, range(0, len(chosen), _LANES)))


def critical_nodes(dag: Dag, finish: Floats, last: int) -> Indices:
    """The chain of nodes that decides when `last` ends, earliest first."""
    position = int(np.flatnonzero(dag.order == last)[0])
    return _walk_back(*dag, finish, position)[::-1]


@kernel(interpret=True)
def _offsets(nodes: int, owner: Indices) -> Indices:
    first = np.zeros(nodes + 1, np.int32)
    for node in owner:
        first[node + 1] += 1
    for node in range(nodes):
        first[node + 1] += first[node]
    return first


@kernel(interpret=True)
def _dependency_order(nodes: int, source: Indices, target: Indices) -> Indices:
    first = _offsets(nodes, source)
    cursor = first.copy()
    successor = np.empty(len(source), np.int32)
    waiting = np.zeros(nodes, np.int32)
    for edge in range(len(source)):
        successor[cursor[source[edge]]] = target[edge]
        cursor[source[edge]] += 1
        waiting[target[edge]] += 1
    # Depth first, so that few finish times are needed at once and they stay in cache.
    ready = np.empty(nodes, np.int32)
    depth = 0
    for node in range(nodes - 1, -1, -1):
        if waiting[node] == 0:
            ready[depth] = node
            depth += 1
    order = np.empty(nodes, np.int32)
    done = 0
    while depth:
        depth -= 1
        node = ready[depth]
        order[done] = node
        done += 1
        for edge in range(first[node], first[node + 1]):
            waiting[successor[edge]] -= 1
            if waiting[successor[edge]] == 0:
                ready[depth] = successor[edge]
                depth += 1
    return order[:done]


@kernel(interpret=True)
def _incoming_edges(
    order: Indices, source: Indices, target: Indices, lag: Floats
) -> tuple[Indices, Indices, Floats]:
    position = np.empty(len(order), np.int32)
    for index in range(len(order)):
        position[order[index]] = index
    into = np.empty(len(target), np.int32)
    for edge in range(len(target)):
        into[edge] = position[target[edge]]
    first = _offsets(len(order), into)
    cursor = first.copy()
    sources = np.empty(len(source), np.int32)
    lags = np.empty(len(source), np.float64)
    for edge in range(len(source)):
        sources[cursor[into[edge]]] = position[source[edge]]
        lags[cursor[into[edge]]] = lag[edge]
        cursor[into[edge]] += 1
    return first, sources, lags


@kernel(interpret=True)
def _finish_times(
    order: Indices, first_edge: Indices, source: Indices, lag: Floats, durations: Floats
) -> Floats:
    finish = np.empty(durations.shape, np.float64)
    for position in range(len(order)):
        node = order[position]
        for lane in range(durations.shape[1]):
            start = 0.0
            for edge in range(first_edge[position], first_edge[position + 1]):
                start = max(start, finish[order[source[edge]], lane] + lag[edge])
            finish[node, lane] = start + durations[node, lane]
    return finish


@kernel(interpret=True)
def _assign_registers(first_edge: Indices, source: Indices) -> tuple[Indices, int]:
    """Give each position a row of scratch space, reused once its last reader has run."""
    nodes = len(first_edge) - 1
    readers = np.zeros(nodes, np.int32)
    for position in source:
        readers[position] += 1
    register = np.empty(nodes, np.int32)
    free = np.empty(nodes, np.int32)
    spare = used = 0
    for position in range(nodes):
        if spare:
            spare -= 1
            register[position] = free[spare]
        else:
            register[position] = used
            used += 1
        for edge in range(first_edge[position], first_edge[position + 1]):
            readers[source[edge]] -= 1
            if readers[source[edge]] == 0:
                free[spare] = register[source[edge]]
                spare += 1
        if readers[position] == 0:
            free[spare] = register[position]
            spare += 1
    return register, used


@kernel(fastmath=True, interpret=True)
def _replay_lanes(
    first_edge: Indices,
    source_register: Indices,
    lag: Floats,
    register: Indices,
    registers: int,
    base: Floats,
    other: Floats,
    label: Indices,
    slot: Indices,
    weight: Floats,
    slots: int,
    chosen: NDArray[np.bool_],
) -> Floats:
    lanes = chosen.shape[1]
    finish = np.empty((registers, lanes), np.float64)
    start = np.empty(lanes, np.float64)
    measured = np.zeros((slots, lanes), np.float64)
    for position in range(len(register)):
        for lane in range(lanes):
            start[lane] = 0.0
        for edge in range(first_edge[position], first_edge[position + 1]):
            row, delay = source_register[edge], lag[edge]
            for lane in range(lanes):
                start[lane] = max(start[lane], finish[row, lane] + delay)
        row, kind = register[position], label[position]
        usual, swapped = base[position], other[position]
        for lane in range(lanes):
            finish[row, lane] = start[lane] + (swapped if chosen[kind, lane] else usual)
        if slot[position] >= 0:
            output, share = slot[position], weight[position]
            for lane in range(lanes):
                measured[output, lane] += share * finish[row, lane]
    return measured


@kernel(interpret=True)
def _walk_back(
    order: Indices, first_edge: Indices, source: Indices, lag: Floats, finish: Floats, position: int
) -> Indices:
    chain = np.empty(position + 1, np.int32)
    length = 0
    while position >= 0:
        chain[length] = order[position]
        length += 1
        latest, binding = -np.inf, -1
        for edge in range(first_edge[position], first_edge[position + 1]):
            ready = finish[order[source[edge]]] + lag[edge]
            if ready > latest:
                latest, binding = ready, source[edge]
        position = binding
    return chain[:length]
