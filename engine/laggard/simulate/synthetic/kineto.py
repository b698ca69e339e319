"""Writes a synthetic job as PyTorch profiler traces."""

import json
from pathlib import Path

import numpy as np

from laggard.simulate.synthetic.groups import LINK, Group, Groups
from laggard.simulate.synthetic.hosts import Hosts
from laggard.simulate.synthetic.kineto_rows import FIRST_PID, EventText, base_time_ns
from laggard.simulate.synthetic.output import open_output
from laggard.simulate.synthetic.run import Simulation
from laggard.simulate.synthetic.spec import Recording

_TRUNCATED_AT = 0.7


def write_traces(simulation: Simulation, recording: Recording, hosts: Hosts, folder: Path) -> None:
    job = simulation.job
    missing = set(recording.missing_ranks)
    events = (
        (rank, text)
        for rank, text in EventText(simulation, recording, hosts).by_rank()
        if rank not in missing
    )
    if recording.merged:
        with open_output(folder / "merged.json", recording.compression) as file:
            file.write(b'{"traceEvents": [\n')
            for _, text in events:
                file.write(text)
            file.write(f"  {_process_name(0, rank=0)}\n]}}\n".encode())
        return
    labels = np.arange(job.ranks)
    if recording.shuffled_names:
        labels = np.random.default_rng([job.seed, 5]).permutation(job.ranks)
    configs = [_group_config(group, recording) for group in simulation.groups.communicators]
    for rank, text in events:
        name = f"rank-{labels[rank]}.pt.trace.json"
        header = _header(rank, simulation.groups, configs, recording, hosts)
        footer = f'  {_process_name(rank)}\n],\n"traceName": "{name}"\n}}\n'
        with open_output(folder / name, recording.compression) as file:
            file.write(header.encode())
            if rank in recording.truncated_ranks:
                file.write(text[: int(len(text) * _TRUNCATED_AT)])
            else:
                file.write(text)
                file.write(footer.encode())


def _group_config(group: Group, recording: Recording) -> str:
    return json.dumps(
        {
            "pg_name": group.name,
            "pg_desc": group.description if recording.group_descriptions else "undefined",
            "backend_config": "cuda:nccl",
            "pg_size": len(group.ranks),
            "ranks": group.ranks,
        }
    )


def _header(
    rank: int, groups: Groups, configs: list[str], recording: Recording, hosts: Hosts
) -> str:
    info = f'"backend": "nccl", "rank": {rank}, "world_size": {len(hosts.name)}'
    if recording.group_metadata:
        own = sorted(set(groups.channel[:LINK, rank].tolist()) - {-1})
        listed = ", ".join(configs[number] for number in own)
        version = "2.17.1" if recording.old_kernel_names else "2.27.5"
        info += (
            f', "pg_count": {len(configs)}, "pg_config": [{listed}], "nccl_version": "{version}"'
        )
    device = {"id": int(hosts.gpu[rank]), "name": hosts.gpu_model[rank], "numSms": 132}
    lines = [
        '"schemaVersion": 1',
        f'"deviceProperties": [{json.dumps(device)}]',
        f'"distributedInfo": {{{info}}}',
        *(['"record_shapes": 1'] if recording.shapes else []),
        *([f'"host_name": "{hosts.name[rank]}"'] if recording.host_names else []),
        '"displayTimeUnit": "ms"',
        f'"baseTimeNanoseconds": {base_time_ns(recording)}',
        '"traceEvents": [\n',
    ]
    return "{\n" + ",\n".join(lines)


def _process_name(owner: int, **args: int) -> str:
    place = {"pid": FIRST_PID + 2 * owner, "tid": 0}
    return json.dumps(
        {"name": "process_name", "ph": "M", **place, "args": {"name": "python3"} | args}
    )
