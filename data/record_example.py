"""Records the example job: four processes of gloo DDP under torch.profiler, with rank 2 slow.

Usage: python data/record_example.py [FOLDER]
"""

import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

WORLD_SIZE, SLOW_RANK, SLOWDOWN = 4, 2, 1.5
WARMUP_STEPS, STEPS = 3, 12
LAYERS, WIDTH, BATCH = 4, 64, 16
FORWARD_S, BACKWARD_S = 0.010, 0.020


def _hold(start: float, seconds: float) -> None:
    """Lets an operator take a fixed time, as it would on a device that the process has alone."""
    scale = SLOWDOWN if dist.get_rank() == SLOW_RANK else 1.0
    time.sleep(max(0.0, start + seconds * scale - time.perf_counter()))


@torch.library.custom_op("example::dense", mutates_args=())
def dense(x: Tensor, weight: Tensor) -> Tensor:
    start = time.perf_counter()
    result = x @ weight
    _hold(start, FORWARD_S)
    return result


@torch.library.custom_op("example::dense_backward", mutates_args=())
def dense_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    start = time.perf_counter()
    result = grad @ weight.T, x.T @ grad
    _hold(start, BACKWARD_S)
    return result


dense.register_autograd(
    lambda ctx, grad: dense_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(dense(x, self.weight))


def train(rank: int, scratch: Path, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group(
        "gloo", init_method=(scratch / "store").as_uri(), rank=rank, world_size=WORLD_SIZE
    )
    model = DistributedDataParallel(nn.Sequential(*(Layer() for _ in range(LAYERS))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn((WARMUP_STEPS + STEPS) * BATCH, WIDTH)
    # Whole batches as items keep the trace small.
    batches = inputs.view(-1, BATCH, WIDTH)
    loader = DataLoader(TensorDataset(batches, batches.sin()), batch_size=None)
    raw = scratch / f"{rank}.json"
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=WARMUP_STEPS, active=STEPS, repeat=1),
        on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(raw)),
        record_shapes=True,
    ) as profiler:
        for x, target in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), target).backward()
            optimizer.step()
            profiler.step()
    dist.barrier()
    dist.destroy_process_group()
    _save(raw, folder / f"rank-{rank}.json.gz", host=f"node-{rank}")


def _save(raw: Path, target: Path, host: str) -> None:
    """Compresses a trace, with this machine's name and the scratch path replaced."""
    text = raw.read_text()
    header = json.loads(text)
    for key, neutral in (("host_name", host), ("traceName", target.stem)):
        text = text.replace(f'"{key}": {json.dumps(header[key])}', f'"{key}": "{neutral}"')
    target.write_bytes(gzip.compress(text.encode(), mtime=0))


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "gloo-slow-rank"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(train, (Path(scratch), folder), nprocs=WORLD_SIZE)


if __name__ == "__main__":
    main()
