"""The Kineto events that stand for each instruction, as templates with `<field>` holes."""

import json
import re
from typing import Any

from laggard.kernels.simulation import synthetic_job as vm
from laggard.simulate.synthetic import groups as rows
from laggard.simulate.synthetic.program import Instruction
from laggard.simulate.synthetic.spec import Recording

TIME_FIELDS = ("start", "duration", "host0", "host1", "host2", "host3")
NUMBER_FIELDS = (
    *("pid", "autograd", "device", "device_pid", "rank", "step", "correlation"),
    *("id0", "id1", "id2", "id3", "tokens", "blocks", "seq", "peer", "position", "peer_position"),
    *("documents", "group", "group_size", "group_start", "group_stride"),
)
TEXT_FIELDS = ("group_ranks", "group_description")
# Host spans nest: each starts this much later than its parent, and ends as much earlier.
NESTING_NS = 4_000
HIDDEN_SIZE = 4096
# The columns that a kernel reads and writes, in hidden sizes, where they are not one and one.
_WIDTHS = {
    "qkv": (1, 3),
    "up": (1, 4),
    "expert_up": (1, 4),
    "activation": (4, 4),
    "down": (4, 1),
    "expert_down": (4, 1),
    "logits": (1, 32),
}

_COMPUTE_STREAM = 7
_BYTES_PER_NS = {rows.TENSOR: 150, rows.CONTEXT: 100}
_NETWORK_BYTES_PER_NS = 20
_COPY_BYTES_PER_NS = 25
_GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_{}_n_tilesize128x128x64_warpgroupsize1x1x1_cublas"
_GROUPED = "void cutlass::device_kernel<cutlass::gemm::kernel::GemmGrouped{}>(Params)"
_FLASH = "void flash::flash_{0}_kernel<Flash_{0}_kernel_traits<128, 128, 64, 4>>(Flash_{0}_params)"
_ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float, 4>>(float*)"
_NATIVE = "void at::native::"
_ELEMENTWISE = _NATIVE + "vectorized_elementwise_kernel<8, at::native::{}>(int)"
_EVALUATE = "autograd::engine::evaluate_function: "
# By (name, backward): the host spans from the outside in, and the kernel.
_KERNELS = {
    ("attention", False): (["aten::_flash_attention_forward"], _FLASH.format("fwd")),
    ("attention", True): (
        [_EVALUATE + "ScaledDotProductFlashAttentionBackward0", "aten::_flash_attention_backward"],
        _FLASH.format("bwd"),
    ),
    ("linear", False): (["aten::mm"], _GEMM.format("tn")),
    ("linear", True): ([_EVALUATE + "MmBackward0", "aten::mm"], _GEMM.format("nt")),
    ("expert", False): (["aten::_grouped_mm"], _GROUPED.format("TN")),
    ("expert", True): (
        [_EVALUATE + "GroupedMmBackward0", "aten::_grouped_mm"],
        _GROUPED.format("NT"),
    ),
    ("optimizer", False): (["Optimizer.step#AdamW.step", "aten::_fused_adamw_"], _ADAM),
    ("norm", False): (["aten::native_layer_norm"], _NATIVE + "vectorized_layer_norm_kernel"),
    ("norm", True): (
        [_EVALUATE + "NativeLayerNormBackward0", "aten::native_layer_norm_backward"],
        _NATIVE + "layer_norm_grad_input_kernel",
    ),
    ("activation", False): (["aten::gelu"], _ELEMENTWISE.format("GeluCUDAKernelImpl")),
    ("activation", True): (
        [_EVALUATE + "GeluBackward0", "aten::gelu_backward"],
        _ELEMENTWISE.format("GeluBackwardCUDAKernelImpl"),
    ),
}
# These run another entry's kernel, on other shapes.
_SAME_KERNEL = {
    **dict.fromkeys(("qkv", "up", "down", "logits"), "linear"),
    **dict.fromkeys(("expert_up", "expert_down"), "expert"),
    "packed_attention": "attention",
}
# The c10d operator, the annotation, `Collective name` and the kernel's part of the name.
_COLLECTIVES = {
    "all_reduce": ("allreduce_", "all_reduce", "allreduce", "AllReduce"),
    "all_gather": ("_allgather_base_", "_all_gather_base", "_allgather_base", "AllGather"),
    "reduce_scatter": (
        *("_reduce_scatter_base_", "_reduce_scatter_base"),
        *("_reduce_scatter_base", "ReduceScatter"),
    ),
    "all_to_all": ("alltoall_base_", "all_to_all", "all_to_allv", "SendRecv"),
    "send": ("send", "send <position>-><peer_position>", "send", "SendRecv"),
    "recv": ("recv_", "recv <position><-<peer_position>", "recv", "SendRecv"),
}
_HOST_SPANS = {
    vm.LOAD: ("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"),
    vm.SYNC: ("cuda_runtime", "cudaStreamSynchronize"),
    vm.SYNC_PREVIOUS: ("cuda_runtime", "cudaEventSynchronize"),
    vm.PAUSE: ("python_function", "Python GC"),
    vm.SAVE: ("user_annotation", "save_checkpoint"),
    vm.END: ("user_annotation", "ProfilerStep#<step>"),
}

Event = dict[str, Any]


def widths(instruction: Instruction) -> tuple[int, int]:
    reads, writes = _WIDTHS.get(instruction.name, (1, 1))
    return reads * HIDDEN_SIZE, writes * HIDDEN_SIZE


def template_of(
    instruction: Instruction, group_size: int, recording: Recording, *, host_only: bool = False
) -> str:
    """The instruction's events, each followed by a comma; empty if it leaves no trace."""
    action = instruction.action
    if action in (vm.FINISH, vm.WAIT) or (action == vm.END and not recording.step_markers):
        return ""
    if action in _HOST_SPANS:
        events = [_host_span(*_HOST_SPANS[action])]
    elif action == vm.COPY:
        events = _copy(instruction)
    elif action in (vm.POST, vm.SEND, vm.RECV):
        events = _communication(instruction, group_size, recording)
    else:
        events = _compute(instruction, recording)
    if host_only:
        events = [event for event in events if event["pid"] != "#device_pid"]
    if recording.merged:
        events = [event | {"args": event.get("args", {}) | {"rank": "#rank"}} for event in events]
    text = "".join(f"  {json.dumps(event)},\n" for event in events)
    # "#field" stands for a bare number, which JSON has no way to leave open.
    return re.sub(r'"#(\w+)"', r"<\1>", text)


def _span(category: str, name: str, place: Event, ts: str, dur: Any, args: Event) -> Event:
    return {"ph": "X", "cat": category, "name": name, **place, "ts": ts, "dur": dur, "args": args}


def _thread(backward: bool = False) -> Event:
    return {"pid": "#pid", "tid": "#autograd" if backward else "#pid"}


def _host_span(category: str, name: str) -> Event:
    args = {"correlation": "#correlation"} if category == "cuda_runtime" else {}
    return _span(category, name, _thread(), "#start", "#duration", {"External id": "#id0"} | args)


def _nested(depth: int, category: str, name: str, thread: Event, args: Event) -> Event:
    length = (vm.LAUNCH_NS - 1_000 - 2 * depth * NESTING_NS) / 1000
    args = {"External id": f"#id{depth}"} | args
    return _span(category, name, thread, f"#host{depth}", length, args)


def _launched(
    call: str, category: str, name: str, thread: Event, stream: int, owner: int, args: Event
) -> list[Event]:
    """A runtime call inside the host span at depth `owner`, its device work, and their arrow."""
    ids = {"External id": f"#id{owner}", "correlation": "#correlation"}
    place = {"pid": "#device_pid", "tid": stream}
    where = {"device": "#device", "context": 1, "stream": stream}
    flow = {"id": "#correlation", "cat": "ac2g", "name": "ac2g"}
    return [
        _nested(3, "cuda_runtime", call, thread, ids),
        {"ph": "s", **flow, **thread, "ts": "#host3"},
        _span(category, name, place, "#start", "#duration", ids | where | args),
        {"ph": "f", **flow, **place, "ts": "#start", "bp": "e"},
    ]


def _copy(instruction: Instruction) -> list[Event]:
    name = "Memcpy HtoD (Pinned -> Device)"
    size = {"bytes": instruction.nominal_ns * _COPY_BYTES_PER_NS}
    return [
        _nested(0, "cpu_op", "aten::copy_", _thread(), {}),
        *_launched("cudaMemcpyAsync", "gpu_memcpy", name, _thread(), _COMPUTE_STREAM, 0, size),
    ]


def _compute(instruction: Instruction, recording: Recording) -> list[Event]:
    (*outer, operator), kernel = _KERNELS[
        _SAME_KERNEL.get(instruction.name, instruction.name), instruction.backward
    ]
    thread = _thread(instruction.backward)
    optimizer = instruction.action == vm.OPTIMIZE
    reads, writes = widths(instruction)
    shapes: dict[str, list[Any]] = {
        "Input type": ["c10::BFloat16", "c10::BFloat16"],
        "Input Dims": [["#tokens", reads], [reads, writes]],
    }
    if instruction.name == "packed_attention":
        shapes["Input type"].append("int")
        shapes["Input Dims"].append(["#documents"])
    # A grouped GEMM fills the GPU once however many tokens it gets, so its grid shows nothing.
    blocks = 132 if optimizer or instruction.name.startswith("expert") else "#blocks"
    launch = {"registers per thread": 168, "grid": [blocks, 1, 1], "block": [384, 1, 1]}
    known = shapes if recording.shapes and not optimizer else {}
    category = "user_annotation" if optimizer else "cpu_op"
    return [
        *(_nested(0, category, name, thread, {}) for name in outer),
        _nested(1, "cpu_op", operator, thread, known),
        *_launched("cudaLaunchKernel", "kernel", kernel, thread, _COMPUTE_STREAM, 1, launch),
    ]


def _communication(instruction: Instruction, group_size: int, recording: Recording) -> list[Event]:
    operator, annotation, collective, kernel = _COLLECTIVES[instruction.name]
    thread = _thread(instruction.backward and instruction.action == vm.POST)
    speed = _BYTES_PER_NS.get(instruction.dimension, _NETWORK_BYTES_PER_NS)
    shard = max(1, instruction.nominal_ns * speed // (2 * group_size))
    inputs = shard * (1 if instruction.name == "all_gather" else group_size)
    outputs = shard * (1 if instruction.name == "reduce_scatter" else group_size)
    details = _details(instruction, collective, inputs, outputs, recording)
    strided = {"Global rank start": "#group_start", "Global rank stride": "#group_stride"}
    shapes = {"Input type": ["c10::BFloat16"], "Input Dims": [[inputs]]} if recording.shapes else {}
    stream = 4 * instruction.stream
    launch = {"registers per thread": 96, "grid": [16, 1, 1], "block": [640, 1, 1]} | details
    name, label = _nccl_kernel(kernel, recording), f"nccl:{annotation}"
    on_device = {"pid": "#device_pid", "tid": stream}
    return [
        _nested(0, "cpu_op", f"c10d::{operator}", thread, {}),
        _nested(1, "cpu_op", "record_param_comms", thread, details and details | strided),
        _nested(2, "user_annotation", label, thread, shapes),
        *_launched("cudaLaunchKernelExC", "kernel", name, thread, stream, 1, launch),
        _span(
            "gpu_user_annotation", label, on_device, "#start", "#duration", {"External id": "#id2"}
        ),
    ]


def _details(
    instruction: Instruction, collective: str, inputs: int, outputs: int, recording: Recording
) -> Event:
    if not recording.group_metadata:
        return {}
    details = {
        "Collective name": collective,
        "In msg nelems": inputs,
        "Out msg nelems": outputs,
        "Group size": "#group_size",
        "dtype": "BFloat16",
        "In split size": "[]",
        "Out split size": "[]",
        "Process Group Name": "<group>",
        "Process Group Description": "<group_description>",
        "Process Group Ranks": "<group_ranks>",
    }
    if recording.sequence_numbers:
        details["Seq"] = "#seq"
        if instruction.action != vm.POST:
            details["Dst Rank" if instruction.action == vm.SEND else "Src Rank"] = "#peer"
    return details


def _nccl_kernel(operation: str, recording: Recording) -> str:
    reduces = "Reduce" in operation
    if recording.old_kernel_names:
        protocol = "SIMPLE" if operation == "SendRecv" else "LL"
        kind = "__nv_bfloat16" if reduces else "int8_t"
        arguments = "ncclDevComm*, unsigned long, ncclWork*"
        return f"ncclKernel_{operation}_RING_{protocol}_Sum_{kind}({arguments})"
    variant = "" if operation == "SendRecv" else "_Sum_bf16_RING_LL" if reduces else "_RING_LL"
    return f"ncclDevKernel_{operation}{variant}(ncclDevKernelArgsStorage<4096ul>)"
