from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from laggard.cli.options import FormatOption, OutOption, parse_ranks
from laggard.cli.output import emit


def _about(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


def synth(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A new or empty folder to write to.")
    ],
    ranks: Annotated[int, _about("GPUs in the job.")] = 8,
    steps: Annotated[int, _about("Steps to record.")] = 20,
    fault: Annotated[
        list[str] | None, _about("A fault to plant; repeatable.", "CAUSE[:NAME=VALUE,...]")
    ] = None,
    kind: Annotated[
        Literal["kineto", "csv", "tsv", "jsonl", "parquet"],
        _about("What to write: profiler traces (kineto), or a step table in this format."),
    ] = "kineto",
    seed: Annotated[int, _about("The same seed gives the same files.")] = 0,
    tensor: Annotated[int, _about("Tensor-parallel degree.")] = 1,
    context: Annotated[int, _about("Context-parallel degree.")] = 1,
    expert: Annotated[int, _about("Expert-parallel degree.")] = 1,
    pipeline: Annotated[int, _about("Pipeline stages.")] = 1,
    chunks: Annotated[
        int, _about("Model chunks in each stage; more than 1 makes the schedule interleaved.")
    ] = 1,
    microbatches: Annotated[
        int,
        _about("Microbatches in a step; 0 means two for each stage, or one without a pipeline."),
    ] = 0,
    layers: Annotated[int, _about("Layers in each chunk; 0 means four, or one in a pipeline.")] = 0,
    fsdp: Annotated[bool, _about("Shard parameters, with prefetch, in place of DDP.")] = False,
    detailed: Annotated[bool, _about("Write six kernels for each layer instead of two.")] = False,
    compute_ms: Annotated[
        float, _about("A rank's forward and backward time in each step.")
    ] = 200.0,
    first_step: Annotated[int, _about("The number of the first step.")] = 0,
    run_ahead: Annotated[bool, _about("Let the host run a step ahead of the GPU.")] = False,
    jitter: Annotated[float, _about("Scale of each operation's heavy-tailed noise.")] = 0.01,
    gpu_spread: Annotated[
        float,
        _about(
            "The difference in speed between the fastest and slowest healthy GPUs, as a fraction."
        ),
    ] = 0.015,
    drift: Annotated[
        float, _about("How far each GPU's speed drifts over time, as a fraction.")
    ] = 0.003,
    slow_first_step: Annotated[float, _about("How much longer the first step is.")] = 0.0,
    overlap_slowdown: Annotated[
        float, _about("How much longer kernels take while a collective runs, as a fraction.")
    ] = 0.05,
    compression: Annotated[Literal["gzip", "zstd"] | None, _about("Compress the files.")] = None,
    gpus_per_host: Annotated[int, _about("Ranks that share a host and its clock.")] = 8,
    clock_offset_ms: Annotated[float, _about("How far apart hosts' clocks are.")] = 0.0,
    clock_drift_ppm: Annotated[float, _about("How fast hosts' clocks drift apart.")] = 0.0,
    clock_jump_ms: Annotated[
        float, _about("Make the last host's clock jump by this much midway.")
    ] = 0.0,
    missing_ranks: Annotated[str | None, _about("Write nothing for these ranks.", "LIST")] = None,
    late_start_ranks: Annotated[
        str | None, _about("These ranks miss the first step.", "LIST")
    ] = None,
    truncated_ranks: Annotated[str | None, _about("Cut these ranks' traces short.", "LIST")] = None,
    lost_collective_ranks: Annotated[
        str | None, _about("These ranks' traces lack one collective.", "LIST")
    ] = None,
    lost_kernel_ranks: Annotated[
        str | None, _about("These ranks' traces lose their early kernels.", "LIST")
    ] = None,
    zeroed_kernel_ranks: Annotated[
        str | None, _about("These ranks' later kernels have times of zero.", "LIST")
    ] = None,
    slow_profiler_ranks: Annotated[
        str | None, _about("These ranks' profilers start seconds late.", "LIST")
    ] = None,
    cut_window: Annotated[bool, _about("Start and stop recording inside a step.")] = False,
    lost_events: Annotated[float, _about("Share of operations, or of rows, to lose.")] = 0.0,
    step_markers: Annotated[bool, _about("Write ProfilerStep spans.")] = True,
    group_metadata: Annotated[bool, _about("Write process groups.")] = True,
    group_descriptions: Annotated[bool, _about("Write what each group is for.")] = True,
    sequence_numbers: Annotated[bool, _about("Write collectives' counters and peers.")] = True,
    shapes: Annotated[bool, _about("Write operators' input shapes.")] = True,
    host_names: Annotated[bool, _about("Write each trace's host.")] = True,
    old_kernel_names: Annotated[
        bool, _about("Name NCCL kernels ncclKernel_*, not ncclDevKernel_*.")
    ] = False,
    shuffled_names: Annotated[bool, _about("Number the files out of rank order.")] = False,
    merged: Annotated[bool, _about("Write all ranks to one trace.")] = False,
    stray_files: Annotated[bool, _about("Add files that are not traces.")] = False,
    columns: Annotated[str | None, _about("A step table's optional columns.", "A,B,...")] = None,
    pieces: Annotated[int, _about("Split a step table into this many files.")] = 1,
    compute_holds_wait: Annotated[
        bool, _about("In a step table, count waiting as compute time.")
    ] = False,
    loading_between_steps: Annotated[bool, _about("Leave loading out of step times.")] = False,
    restart_step: Annotated[int | None, _about("Restart on other hosts at this step.")] = None,
    replaced_ranks: Annotated[
        str | None, _about("At the restart, these ranks' hosts are replaced by spares.", "LIST")
    ] = None,
    format: FormatOption = None,
    out: OutOption = None,
) -> None:
    """Generate traces or step tables with planted faults, and list those in FOLDER.truth.json.

    Causes in a machine: slow_worker, throttling, degrading, slow_memory, slow_copies,
    mixed_hardware, network. On the host: data_loading, gc_pause, host_stall, checkpoint. In the
    work: outlier_input, sequence_imbalance, packed_sequences, long_documents, taking_turns,
    busy_expert, evaluation, stage_imbalance, loss_layer. Settings: ranks (as in 3+5), size,
    first_step, last_step, every, stage, dimension, marked.

    Example:
      laggard synth demo --ranks 16 --tensor 2 --fault slow_worker:ranks=5,size=0.3,first_step=8
    """
    options = dict(locals())
    from dataclasses import fields

    from laggard.api import synth as api
    from laggard.report.text.synth import faults_table, truth_text
    from laggard.simulate.synthetic.spec import RANK_LISTS

    for name in RANK_LISTS:
        options[name] = parse_ranks(options.pop(name)) or ()
    if options.pop("columns") is not None:
        options["columns"] = (columns or "").replace(",", " ").split()

    def among(part: Any) -> Any:
        return part(**{f.name: options[f.name] for f in fields(part) if f.name in options})

    truth = api.synth(
        folder,
        ranks=ranks,
        steps=steps,
        layout=among(api.Layout),
        faults=fault or (),
        noise=among(api.Noise),
        recording=among(api.Recording),
        compute_ms=compute_ms,
        first_step=first_step,
        run_ahead=run_ahead,
        seed=seed,
    )
    emit(truth, format, out, text=truth_text, rows=faults_table)
