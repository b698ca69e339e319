"""Runs a training program on imaginary hosts and GPUs, one instruction across ranks at a time.

Noise is a hash of (seed, step, instruction, rank), so a run without a fault meets the same noise.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.compiler import kernel
from laggard.kernels.simulation.draws import draw

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# Instructions.
LOAD, COPY, COMPUTE, EXPERT, OPTIMIZE, POST, FINISH, SEND, RECV = range(9)
WAIT, SYNC, SYNC_PREVIOUS, PAUSE, SAVE, END = range(9, 15)
# Columns of a program. REFERS is an earlier instruction, or the number of a pause site.
ACTION, STAGE, STREAM, NOMINAL, MICROBATCH, DIMENSION, REFERS, OPERATOR = range(8)
# Kinds of operator, which faults slow by different amounts. The last two run only if planted.
MATMUL, ATTENTION, MEMORY_BOUND, HOST_COPY, EVALUATION, LOSS = range(6)
# Rows of the clocks, which carry over between steps. Communication streams follow.
HOST, DEVICE, OVERLAP_ENDS, STEP_BEGAN, PREVIOUS_DEVICE, FIRST_STREAM = range(6)
# What is measured for each rank and step.
BEGAN, LENGTH, COMPUTING, WAITING, LOADING = range(5)
# What is measured for each instruction and rank.
LAUNCHED, STARTED, ENDED = range(3)

PAUSE_SITES = 4
NOISE_BITS = 12
# From the host entering an operator to the earliest start of its kernel.
LAUNCH_NS = 40_000.0
# The host's time between launches, as a share of the kernel's time.
_HOST_SHARE = 0.15
_END_SCATTER_NS = 4_000.0


class Machine(NamedTuple):
    """What stays fixed for a job."""

    program: Ints
    # [dimension, rank]: the communicator, or the link to the next stage.
    channel: Ints
    # Equally likely draws of the noise, with unit scale.
    noise: Floats
    jitter: float
    overlap_slowdown: float
    seed: int


class Conditions(NamedTuple):
    """What varies. The first axis is the step and the last the rank, except in `transfer`."""

    # Multipliers of time. The middle axis is the kind of operator, or for `work` the microbatch.
    kernel_time: Floats
    operator_time: Floats
    work: Floats
    expert_work: Floats
    transfer: Floats
    # Extra time on the host.
    load_ns: Floats
    gc_ns: Floats
    stall_ns: Floats
    save_ns: Floats


@kernel(inline=True)
def _noisy(noise: Floats, scale: float, key: int, index: int) -> float:
    return float(max(0.2, 1.0 + scale * noise[draw(key, index) >> (63 - NOISE_BITS)]))


@kernel(allocates=False)
def _compute(
    machine: Machine, now: Conditions, s: int, i: int, key: int, clocks: Floats, times: Floats
) -> None:
    row, noise, width = machine.program[i], machine.noise, times.shape[2]
    action, nominal, first = row[ACTION], row[NOMINAL], row[STAGE] * width
    speed, work, expert = now.kernel_time[s], now.work[s, row[MICROBATCH]], now.expert_work[s]
    slowed, scale = 1.0 + machine.overlap_slowdown, now.operator_time[s, row[OPERATOR]]
    for w in range(width):
        rank = first + w
        if scale[rank] == 0:
            times[LAUNCHED, i, w] = times[STARTED, i, w] = times[ENDED, i, w] = clocks[HOST, rank]
            continue
        duration = nominal * scale[rank] * _noisy(noise, machine.jitter, key, rank)
        if action != COPY:
            duration *= speed[rank]
        if action in (COMPUTE, EXPERT):
            duration *= work[rank]
        if action == EXPERT:
            duration *= expert[rank]
        launch = clocks[HOST, rank]
        start = max(launch + LAUNCH_NS, clocks[DEVICE, rank] + 1_000.0)
        # A collective takes SMs from compute for as long as it runs, waiting included.
        shared = min(max(clocks[OVERLAP_ENDS, rank] - start, 0.0), duration * slowed)
        end = start + duration + shared * (1.0 - 1.0 / slowed)
        times[LAUNCHED, i, w], times[STARTED, i, w], times[ENDED, i, w] = launch, start, end
        clocks[HOST, rank] = launch + LAUNCH_NS + _HOST_SHARE * nominal
        clocks[DEVICE, rank] = end


@kernel(allocates=False)
def _post(machine: Machine, i: int, clocks: Floats, latest: Floats, times: Floats) -> None:
    """Launch communication, which starts after the compute queued before it."""
    row, width = machine.program[i], times.shape[2]
    channel = machine.channel[row[DIMENSION]]
    for w in range(width):
        rank = row[STAGE] * width + w
        launch = clocks[HOST, rank]
        start = max(launch + LAUNCH_NS, max(clocks[DEVICE, rank], clocks[row[STREAM], rank]) + 2e3)
        times[LAUNCHED, i, w], times[STARTED, i, w] = launch, start
        clocks[HOST, rank] = launch + 2 * LAUNCH_NS
        if row[ACTION] == POST:
            latest[channel[rank]] = max(latest[channel[rank]], start)


@kernel(allocates=False)
def _finish(
    machine: Machine,
    transfer: Floats,
    i: int,
    key: int,
    clocks: Floats,
    latest: Floats,
    times: Floats,
) -> None:
    """End a collective one transfer after its last member started."""
    row, width = machine.program[i], times.shape[2]
    channel, noise = machine.channel[row[DIMENSION]], machine.noise
    for w in range(width):
        rank = row[STAGE] * width + w
        group = channel[rank]
        moving = row[NOMINAL] * transfer[group] * _noisy(noise, 2 * machine.jitter, key, group)
        scatter = _END_SCATTER_NS * (draw(key + 1, rank) >> 53) / 1024
        end = latest[group] + moving + scatter
        times[ENDED, row[REFERS], w] = clocks[row[STREAM], rank] = end
        clocks[OVERLAP_ENDS, rank] = max(clocks[OVERLAP_ENDS, rank], end)


@kernel(allocates=False)
def _deliver(
    machine: Machine, transfer: Floats, i: int, key: int, clocks: Floats, times: Floats
) -> None:
    """End a receive and its send, which move data only once both have started."""
    row, width = machine.program[i], times.shape[2]
    sent = row[REFERS]
    send = machine.program[sent]
    # A link belongs to the end that sends activations: the one on the even stream.
    owner = send[STAGE] if (send[STREAM] - FIRST_STREAM) % 2 == 0 else row[STAGE]
    for w in range(width):
        sender, receiver = send[STAGE] * width + w, row[STAGE] * width + w
        link = machine.channel[row[DIMENSION], owner * width + w]
        times[STARTED, sent, w] = max(times[STARTED, sent, w], clocks[send[STREAM], sender] + 2e3)
        moving = row[NOMINAL] * transfer[link] * _noisy(machine.noise, 2 * machine.jitter, key, w)
        end = max(times[STARTED, sent, w], times[STARTED, i, w]) + moving
        times[ENDED, sent, w] = clocks[send[STREAM], sender] = end
        times[ENDED, i, w] = clocks[row[STREAM], receiver] = end + 2_000.0


@kernel(allocates=False)
def _hold_host(
    machine: Machine, now: Conditions, s: int, i: int, key: int, clocks: Floats, times: Floats
) -> None:
    row, noise, width = machine.program[i], machine.noise, times.shape[2]
    action, first = row[ACTION], row[STAGE] * width
    load, gc, stall, save = now.load_ns[s], now.gc_ns[s], now.stall_ns[s], now.save_ns[s]
    for w in range(width):
        rank = first + w
        start = end = clocks[HOST, rank]
        unseen = 0.0
        if action == LOAD:
            end += row[NOMINAL] * _noisy(noise, 10 * machine.jitter, key, rank) + load[rank]
        elif action == SYNC:
            end = max(start, clocks[DEVICE, rank]) + 10_000.0
        elif action == SYNC_PREVIOUS:
            end = max(start, clocks[PREVIOUS_DEVICE, rank]) + 10_000.0
        elif action == SAVE:
            end += save[rank]
        elif gc[rank] + stall[rank] > 0 and draw(key, rank) % PAUSE_SITES == row[REFERS]:
            end += gc[rank]
            unseen = stall[rank]
        times[LAUNCHED, i, w], times[STARTED, i, w], times[ENDED, i, w] = start, start, end
        clocks[HOST, rank] = end + unseen + 5_000.0


@kernel(allocates=False)
def _account(row: Ints, i: int, clocks: Floats, times: Floats, totals: Floats) -> None:
    """Apply a wait or the end of a step, and add what an instruction took to the step's totals."""
    action, width = row[ACTION], times.shape[2]
    first = row[STAGE] * width
    if action in (COPY, COMPUTE, EXPERT, OPTIMIZE, LOAD):
        total = totals[LOADING if action == LOAD else COMPUTING]
        for w in range(width):
            total[first + w] += times[ENDED, i, w] - times[STARTED, i, w]
    elif action == WAIT:
        for w in range(width):
            rank, end = first + w, times[ENDED, row[REFERS], w]
            totals[WAITING, rank] += max(0.0, end - max(clocks[DEVICE, rank], clocks[HOST, rank]))
            clocks[DEVICE, rank] = max(clocks[DEVICE, rank], end)
    elif action == END:
        for w in range(width):
            rank = first + w
            began, ended = clocks[STEP_BEGAN, rank], clocks[HOST, rank]
            times[LAUNCHED, i, w], times[STARTED, i, w], times[ENDED, i, w] = began, began, ended
            totals[BEGAN, rank], totals[LENGTH, rank] = began, ended - began
            clocks[STEP_BEGAN, rank] = ended
            clocks[HOST, rank] = ended + 20_000.0
            clocks[PREVIOUS_DEVICE, rank] = clocks[DEVICE, rank]


@kernel
def run_steps(
    machine: Machine,
    now: Conditions,
    first_step: int,
    clocks: Floats,
    times: Floats,
    totals: Floats,
) -> None:
    """Advance `clocks`, and fill totals[step, measure, rank] and times[step, when, row, member].

    `times` may hold a single step, which is then overwritten.
    """
    latest = np.zeros(now.transfer.shape[1])
    for s in range(totals.shape[0]):
        step_key = draw(machine.seed, first_step + s)
        step_times = times[s % times.shape[0]]
        for i in range(machine.program.shape[0]):
            row = machine.program[i]
            action, key = row[ACTION], draw(step_key, i)
            if action in (COPY, COMPUTE, EXPERT, OPTIMIZE):
                _compute(machine, now, s, i, key, clocks, step_times)
            elif action in (POST, SEND, RECV):
                _post(machine, i, clocks, latest, step_times)
                if action == RECV:
                    _deliver(machine, now.transfer[s], i, key, clocks, step_times)
            elif action == FINISH:
                # Keyed by its microbatch column, which all stages of one collective share.
                shared_key = draw(step_key + 1, row[MICROBATCH])
                _finish(machine, now.transfer[s], i, shared_key, clocks, latest, step_times)
            elif action not in (WAIT, END):
                site_key = step_key if action == PAUSE else key
                _hold_host(machine, now, s, i, site_key, clocks, step_times)
            _account(row, i, clocks, step_times, totals[s])
