from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from laggard.cli.options import FormatOption, OutOption
from laggard.cli.output import emit
from laggard.errors import UsageError

T = TypeVar("T")

app = typer.Typer(
    help="""Model what stragglers would cost and what mitigations would gain, with no real job.

    Results are means over many random trials, with 95% confidence intervals.

    Example:
      laggard simulate barrier --gpus 1024 --slow-gpus 1 --slow-speed 0.7
    """
)


def _about(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


Gpus = Annotated[int, _about("GPUs in the job.")]
SlowGpus = Annotated[int, _about("How many of them are slow.")]
SlowSpeed = Annotated[float, _about("The speed of the slow ones; 0.7 is 70% of a healthy one's.")]
ComputeMs = Annotated[float, _about("A healthy GPU's compute time in each step.")]
AllreduceMs = Annotated[float, _about("The duration of an all-reduce over all GPUs.")]
Variability = Annotated[
    float, _about("Standard deviation of compute time, as a fraction of its mean.")
]
Steps = Annotated[int, _about("Steps to simulate.")]
Draws = Annotated[int, _about("Independent runs to average.")]
Seed = Annotated[int, _about("The same seed gives the same result.")]


@app.command()
def barrier(
    gpus: Gpus = 64,
    slow_gpus: SlowGpus = 1,
    slow_speed: SlowSpeed = 0.7,
    load_ms: Annotated[float, _about("Time spent loading data in each step.")] = 50.0,
    compute_ms: ComputeMs = 300.0,
    allreduce_ms: AllreduceMs = 60.0,
    variability: Variability = 0.0,
    price: Annotated[float | None, _about("The cost of a GPU-hour.")] = None,
    steps: Steps = 10_000,
    seed: Seed = 0,
    html: Annotated[Path | None, _about("Also write a page with sliders.", "FILE")] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """What slow GPUs and noise cost when every step waits for the last GPU.

    Example:
      laggard simulate barrier --gpus 1024 --slow-gpus 0 --variability 0.05 --price 2.5
    """
    parameters = _parameters(locals())
    from laggard.api.simulate import barrier
    from laggard.report.text.simulation import barrier_text, rows_of

    emit(barrier(**parameters), format, out, text=barrier_text, rows=lambda each: rows_of([each]))
    if html:
        from laggard.api.simulator_page import write_simulator_page

        write_simulator_page(html, **parameters)


@app.command()
def pipeline(
    schedule: Annotated[
        Literal["gpipe", "1f1b", "interleaved", "zero-bubble"], _about("The pipeline schedule.")
    ] = "1f1b",
    stages: Annotated[int, _about("Pipeline stages.")] = 4,
    microbatches: Annotated[int, _about("Microbatches in a step.")] = 12,
    chunks: Annotated[
        int | None, _about("Model chunks in each stage, for the interleaved schedule. Default: 2.")
    ] = None,
    forward_ms: Annotated[
        float, _about("Time for one microbatch's forward pass on one stage.")
    ] = 10.0,
    backward_ms: Annotated[
        float, _about("Time for one microbatch's backward pass on one stage.")
    ] = 20.0,
    optimizer_ms: Annotated[float, _about("Time for the optimizer's step.")] = 0.0,
    stage_loads: Annotated[str | None, _about("Each stage's relative work.", "A,B,...")] = None,
    transfer_ms: Annotated[float, _about("Time for one send over a healthy link.")] = 0.0,
    slow_link: Annotated[int, _about("The slow link joins this stage to the next.")] = 0,
    link_delay_ms: Annotated[
        float, _about("The delay that the slow link adds to each send.")
    ] = 0.0,
    adapt_warmup: Annotated[
        bool, _about("Hide the link's delay with extra warm-up microbatches.")
    ] = False,
    host_transfers: Annotated[
        bool, _about("Send through the CPU, so that sends do not block the GPU.")
    ] = False,
    stall_ms: Annotated[
        float, _about("Pause one stage once, between two steps, for this long.")
    ] = 0.0,
    stall_stage: Annotated[int, _about("The stage that pauses.")] = 0,
    stall_step: Annotated[int, _about("The step after which that stage pauses.")] = 0,
    variability: Variability = 0.0,
    steps: Steps = 4,
    draws: Draws = 200,
    seed: Seed = 0,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Bubbles and activation memory of a pipeline with uneven stages or a slow link.

    Example:
      laggard simulate pipeline --stage-loads 1,1,1,1.3 --slow-link 1 --link-delay-ms 25
    """
    parameters = _parameters(locals())
    parameters["stage_loads"] = _listed(stage_loads, float, "--stage-loads", "1,1,1,1.3")
    from laggard.api.simulate import pipeline
    from laggard.report.text.simulation import pipeline_text, rows_of

    emit(pipeline(**parameters), format, out, text=pipeline_text, rows=lambda each: rows_of([each]))


@app.command()
def hierarchical(
    gpus: Gpus = 64,
    levels: Annotated[
        str | None,
        _about(
            "Every PERIOD steps, groups of SIZE GPUs average their weights. Default: "
            "2:8,4:32,8:all.",
            "PERIOD:SIZE,...",
        ),
    ] = None,
    warmup_steps: Annotated[int, _about("Synchronous steps at the start.")] = 0,
    compute_ms: ComputeMs = 55.0,
    allreduce_ms: AllreduceMs = 0.0,
    stall_ms: Annotated[float, _about("The length of a stall.")] = 1000.0,
    stall_rate: Annotated[float, _about("The share of its steps in which a GPU stalls.")] = 0.01,
    variability: Variability = 0.0,
    slow_gpus: SlowGpus = 0,
    slow_speed: SlowSpeed = 0.7,
    steps: Steps = 10_000,
    seed: Seed = 0,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """What hierarchical SGD gains over synchronous SGD when GPUs stall at random.

    Example:
      laggard simulate hierarchical --gpus 64 --levels 2:8,4:32,8:64 --stall-rate 0.02
    """
    parameters = _parameters(locals())

    def level(text: str) -> tuple[int, int]:
        period, size = text.split(":")
        return int(period), gpus if size.strip() == "all" else int(size)

    pairs = _listed(levels, level, "--levels", "2:8,4:32,8:all")
    parameters["levels"] = dict(pairs)
    if len(parameters["levels"]) < len(pairs):
        raise UsageError("--levels: a period is given twice")
    from laggard.api.simulate import hierarchical
    from laggard.report.text.simulation import hierarchical_text, rows_of

    result = hierarchical(**parameters)
    emit(result, format, out, text=hierarchical_text, rows=lambda each: rows_of([each]))


@app.command("async")
def asynchronous(
    workers: Annotated[int, _about("Workers that compute gradients.")] = 8,
    k: Annotated[
        int | None, _about("Update after this many gradients. Default: half the workers.")
    ] = None,
    fixed_ms: Annotated[float, _about("The shortest time that computing a gradient takes.")] = 0.0,
    random_ms: Annotated[
        float, _about("The mean of the random (exponential) time added to each gradient.")
    ] = 100.0,
    slow_workers: SlowGpus = 0,
    slow_speed: SlowSpeed = 0.7,
    learning_rate: Annotated[
        float | None, _about("The learning rate of every method. Default: 0.4 / workers.")
    ] = None,
    gradient_noise: Annotated[
        float, _about("Standard deviation of the noise in one gradient.")
    ] = 0.5,
    target_error: Annotated[
        float, _about("The loss to reach, as a fraction of the initial loss.")
    ] = 0.05,
    steps: Annotated[int, _about("Run for as long as this many synchronous steps.")] = 300,
    draws: Draws = 20,
    seed: Seed = 0,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Compare K-sync, K-async and asynchronous SGD by staleness, wasted work and convergence.

    Example:
      laggard simulate async --workers 16 --k 12
    """
    parameters = _parameters(locals())
    from laggard.api.simulate import asynchronous
    from laggard.report.text.simulation import async_text, rows_of

    result = asynchronous(**parameters)
    emit(result, format, out, text=async_text, rows=lambda each: rows_of(each.methods))


@app.command()
def ntp(
    gpus: Gpus = 32_768,
    tensor: Annotated[int, _about("GPUs in a tensor-parallel group.")] = 64,
    pipeline: Annotated[int, _about("Tensor-parallel groups (pipeline stages) in a replica.")] = 1,
    failed_fraction: Annotated[float, _about("The chance that a GPU is down.")] = 0.001,
    spare_groups: Annotated[
        int | None, _about("Spare tensor-parallel groups. Default: as many as break on average.")
    ] = None,
    min_tensor: Annotated[
        int | None, _about("The fewest GPUs that a group can run on. Default: 7/8 of --tensor.")
    ] = None,
    local_batch: Annotated[
        int | None,
        _about("Samples in a replica's batch, so that a weakened group drops only whole samples."),
    ] = None,
    boost: Annotated[
        float, _about("How much faster a weakened group runs on extra power; 0.1 is 10%.")
    ] = 0.1,
    draws: Draws = 10_000,
    seed: Seed = 0,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Compare answers to GPU failures: dropping replicas, spares, nonuniform tensor parallelism.

    Example:
      laggard simulate ntp --gpus 32768 --tensor 64 --failed-fraction 0.001
    """
    parameters = _parameters(locals())
    from laggard.api.simulate import ntp
    from laggard.report.text.simulation import ntp_text, rows_of

    emit(ntp(**parameters), format, out, text=ntp_text, rows=lambda each: rows_of(each.strategies))


def _parameters(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's options are named as its model's parameters are."""
    return {
        name: value for name, value in arguments.items() if name not in ("format", "out", "html")
    }


def _listed(text: str | None, parse: Callable[[str], T], flag: str, example: str) -> list[T]:
    try:
        return [] if text is None else [parse(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"{flag}: cannot read {text!r}; write it like {example}") from None
