"""A real JAX job on CPUs, with one process for each rank. Run as a script, this is one of them."""

import os
import socket
import subprocess
import sys
import time

STEPS = 14
HOST_S, DELAY_S = 0.03, 0.12


def run(folder, late, *, marked=True, blocks=True, devices=1, processes=2):
    """Profiles into `folder`/a, `folder`/b and so on, while process `late` sleeps in every step."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    flags = int(marked), int(blocks)
    children = [
        subprocess.Popen(
            [sys.executable, __file__, *map(str, (folder, port, index, processes, late, *flags))],
            env=environment,
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(processes)
    ]
    try:
        for child in children:
            errors = child.communicate(timeout=600)[1]
            assert child.returncode == 0, errors
    finally:
        for child in children:
            child.kill()


def train(folder, port, index, processes, late, marked, blocks):
    from contextlib import nullcontext

    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()), ("data",))
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    rows = np.ones((64 * jax.local_device_count(), 256), np.float32)
    batch = jax.make_array_from_process_local_data(split, rows)
    weights = jax.make_array_from_process_local_data(whole, np.eye(256, dtype=np.float32))

    @jax.jit
    def train_step(weights, batch):
        return weights - 0.01 * jax.grad(lambda w: jnp.tanh(batch @ w).mean())(weights)

    for _ in range(2):
        weights = train_step(weights, batch).block_until_ready()
    with jax.profiler.trace(f"{folder}/{'abcd'[index]}"):
        for step in range(100, 100 + STEPS):
            mark = jax.profiler.StepTraceAnnotation
            with mark("train", step_num=step) if marked else nullcontext():
                time.sleep(HOST_S + DELAY_S * (index == late))
                weights = train_step(weights, batch)
                if blocks:
                    weights.block_until_ready()
        weights.block_until_ready()


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:]))
