"""What a span is, judged by its category and name. Callers pass each distinct name once."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from laggard.readers.spans import Kind, Op


class Role(IntEnum):
    """What else a span tells about those inside it or launched from it."""

    NONE = 0
    # A tensor operator: compute, if it is outermost and nothing ran on a device.
    TENSOR = 1
    # The host's call for a communication (c10d::allreduce_).
    CALL = 2
    # The operator that carries a communication's metadata (record_param_comms).
    PARAMETERS = 3
    # The backend's label around a launch (nccl:all_reduce).
    LABEL = 4
    WAIT = 5
    # A communication kernel from outside NCCL, which belongs to no process group.
    CUSTOM = 6
    # An operator that only runs others, such as a compiled graph.
    WRAPPER = 7


class Class(NamedTuple):
    kind: Kind
    on_device: bool = False
    role: Role = Role.NONE
    op: Op = Op.UNKNOWN
    step: int = -1


_KERNEL = {"kernel", "mtia_ccp_events"}
_MEMORY = {"gpu_memcpy", "gpu_memset", "memcpy", "memset"}
_OTHER_ON_DEVICE = {"gpu_user_annotation": Kind.ANNOTATION, "cuda_sync": Kind.OTHER}
_OPERATOR = {"cpu_op", "operator"}
_LAUNCH = {"runtime"} | {
    f"{vendor}_{layer}"
    for vendor in ("cuda", "hip", "xpu", "mtia", "privateuse1")
    for layer in ("runtime", "driver")
}
_KINETO = _KERNEL | _OPERATOR | _LAUNCH | {"user_annotation", "python_function", "gpu_memcpy"}

# Searched in order, in the name without separators.
_OPS = (
    ("barrier", Op.BARRIER),
    ("reducescatter", Op.REDUCE_SCATTER),
    ("allreduce|crossdevicereduce", Op.ALL_REDUCE),
    ("allgather", Op.ALL_GATHER),
    ("alltoall|all2all", Op.ALL_TO_ALL),
    ("broadcast|bcast", Op.BROADCAST),
    ("send.*(recv|receive)|(recv|receive).*send", Op.SEND_RECV),
    ("send", Op.SEND),
    ("recv|receive", Op.RECV),
    ("reduce", Op.REDUCE),
    ("gather", Op.GATHER),
    ("scatter", Op.SCATTER),
)
_NCCL_KERNEL = re.compile(
    r"\b(?:nccl|rccl|msccl|oneccl)\w*?(?:Kernel|Func|_|:|All[RGT]|ReduceScatter|SendRecv)"
)
_EXPERTS = r"\b(?:deep_ep|dpsk::ep|hybrid_ep)::(?:\w+::)*"
_USERBUFFERS = r"\buserbuffers_fp\d+_sum_inplace_gpu_"
# Kernels of other libraries that wait for peers. The first to match gives the operation; with None,
# the kernel's name does.
_WAITING_KERNELS = tuple(
    (re.compile(pattern, re.IGNORECASE), op)
    for pattern, op in (
        # DeepEP. The layout and the epilogues are worked out locally.
        (
            rf"{_EXPERTS}(?!get_|\w*epilogue)\w*?(?:dispatch|combine|cached_notify)\w*$",
            Op.ALL_TO_ALL,
        ),
        (rf"{_EXPERTS}(?:barrier|device_sync|clean_low_latency_buffer)", Op.BARRIER),
        # Transformer Engine's overlap of tensor parallelism. Its plain sends do not wait.
        (rf"{_USERBUFFERS}\w*?_rs(?:_|$)", Op.REDUCE_SCATTER),
        (rf"{_USERBUFFERS}\w*?_ag(?:_|$)", Op.ALL_GATHER),
        (_USERBUFFERS, Op.ALL_REDUCE),
        (r"\bkuserbuffers_(?:push|pull)(?:send)?recv", Op.UNKNOWN),
        # PyTorch's symmetric memory, and its operators on NVSHMEM.
        (r"\bsymmetric_memory::\w*(?:barrier|signal)_kernel", None),
        (r"\b(?:nv|roc)shmem_extension::\w*(?:alltoall|exchangesplit)", Op.ALL_TO_ALL),
        # NVSHMEM's own.
        (r"_on_stream_kernel|\bnvshmemi?_\w*(?:wait|barrier|sync|quiet)", None),
        (
            r"(?:multimem|one_?shot|two_?shot|symm_mem|nvshmem|custom|quick|trtllm|lamport)\w*?"
            r"(?:all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|broadcast)"
            r"|multimem\w*?reduce|all_?reduce_(?:fusion|one_?shot|two_?shot)|cross_device_reduce",
            None,
        ),
    )
)
_PEER_COPY = re.compile(r"\bkuserbuffers_")
_BACKEND_SPAN = re.compile(r"(gloo|mpi|nccl|rccl|xccl|ucc|hccl):(?!:)(.*)", re.DOTALL)
_CALL = re.compile(r"_?c10d(?:_functional\w*)?::")
_TENSOR_OPERATOR = re.compile(r"(?!autograd::|profiler::|torch::)\w+::\w|\w*cpp_fused")
_WRAPPER = re.compile(r"autograd::|CompiledFunction|Torch-Compiled|CheckpointFunction")
_PEER = re.compile(r"\w+:(?:send \d+->|recv \d+<-)(\d{1,8})$")
_PROFILER_STEP = re.compile(r"ProfilerStep ?#(\d{1,15})")

# These match a name's words, in lower case and joined by single spaces.
_STEP_WORDS = re.compile(
    r"(?:(?:train|training|global|profiler) )?(?:step|iteration|iter)(?: (\d{1,15}))?"
)
_HOST_WORDS = (
    (
        Kind.DATALOAD,
        r"^enumerate data (loader|pipe)|^(next |train )?data ?(load|loader|loading|fetch|wait)"
        r"( next| iter| wait| time)?$|^(get|next|load|fetch|read|wait( for)?)( next)? (data|batch)$"
        r"|^batch (generator|load|loading|fetch)$|dataloader next$|^(data|loader|data time)$",
    ),
    (Kind.GC, r"^(python |manual )?(gc( collect| pause)?|garbage collect(ion|or)?)$"),
    (
        Kind.CHECKPOINT,
        r"^(async )?(checkpoint|checkpointing|ckpt)$|^(torch|dcp|model) (async )?save$"
        r"|^(\w+ )?(save|saving|write|dump) (\w+ )?(checkpoint|ckpt|snapshot|model|state)$"
        r"|^(checkpoint|ckpt) (save|saving|write)$",
    ),
    (Kind.OPTIMIZER, r"^optimizer step\b|^(optimizer|optim|optim step|opt step)$"),
)
_PYTHON_FRAMES = (
    (Kind.GC, r"Python GC$|<built-in function collect>$"),
    (Kind.DATALOAD, r".*utils[/\\]data[/\\]dataloader\.py\(\d+\): __next__$"),
    (
        Kind.CHECKPOINT,
        r".*(torch[/\\]serialization|checkpoint[/\\]state_dict_saver)\.py\(\d+\): (async_)?save$",
    ),
)
_PYTHON_ENDINGS = ("GC", "collect>", "__next__", "save")
_COMMUNICATION_WORDS = re.compile(
    r"\b(all ?(reduce|gather|to ?all)|reduce ?scatter|broadcast|barrier|i?send|i?recv|receive)\b"
)
_IDLE_WORDS = re.compile(r"\b(wait\w*|idle|sleep|bubble|stall|sync\w*|comm|communication|p 2 p)\b")
_ELEMENT_BYTES = {
    size_name: size
    for size, names in {
        1: "byte char bool unsignedchar signedchar int8 uint8",
        2: "half bfloat16 float16 short shortint int16 uint16",
        4: "float float32 int int32 uint32 complexhalf",
        8: "double float64 long longint longlong int64 uint64 complexfloat complex<float>",
        16: "complexdouble complex<double>",
    }.items()
    for size_name in names.split()
}


def is_kineto_category(category: str) -> bool:
    return category.lower() in _KINETO


@lru_cache(maxsize=2**15)
def classify_kineto(category: str, name: str) -> Class:
    category = category.lower()
    if category in _KERNEL:
        return classify_kernel(name)
    if category in _MEMORY:
        return Class(Kind.MEMORY, on_device=True)
    if category in _OTHER_ON_DEVICE:
        return Class(_OTHER_ON_DEVICE[category], on_device=True)
    if category in _LAUNCH:
        return Class(Kind.LAUNCH)
    if category == "python_function":
        frames = _PYTHON_FRAMES if name.endswith(_PYTHON_ENDINGS) else ()
        return Class(next((kind for kind, frame in frames if re.match(frame, name)), Kind.PYTHON))
    if category == "user_annotation":
        return classify_host(name, Kind.ANNOTATION)
    if category in _OPERATOR:
        # Until 2022, users' annotations had this category too.
        return classify_host(name, Kind.OPERATOR)
    return Class(Kind.OTHER)


def classify_kernel(name: str) -> Class:
    # Template and call arguments can mention anything.
    function = re.split(r"[<(]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    if _NCCL_KERNEL.search(function):
        return Class(Kind.COMMUNICATION, True, op=op_named(function))
    for pattern, op in _WAITING_KERNELS:
        if pattern.search(function):
            return Class(
                Kind.COMMUNICATION, True, Role.CUSTOM, op_named(function) if op is None else op
            )
    if _PEER_COPY.search(function):
        return Class(Kind.MEMORY, on_device=True)
    return Class(Kind.COMPUTE, on_device=True)


def classify_host(name: str, default: Kind) -> Class:
    """An operator or annotation of PyTorch's."""
    if step := _PROFILER_STEP.fullmatch(name):
        return Class(Kind.STEP, step=int(step[1]))
    if backend := _BACKEND_SPAN.match(name):
        if backend[1] in ("gloo", "mpi"):
            return Class(Kind.COMMUNICATION, op=op_named(backend[2]))
        return Class(Kind.ANNOTATION, role=Role.LABEL, op=op_named(backend[2]))
    if name == "record_param_comms":
        return Class(default, role=Role.PARAMETERS)
    if call := _CALL.match(name):
        if name.startswith("c10d::"):
            return Class(default, role=Role.CALL, op=op_named(name[call.end() :]))
        return Class(default, role=Role.WAIT)
    if _TENSOR_OPERATOR.match(name) and default == Kind.OPERATOR:
        return Class(default, role=Role.WAIT if "wait" in name.lower() else Role.TENSOR)
    if _WRAPPER.match(name):
        return Class(default, role=Role.WRAPPER)
    return Class(_kind_by_words(_words(name)) or default)


@lru_cache(maxsize=2**15)
def classify_plain(category: str, name: str) -> Class:
    """A span from any other tracer, where only the wording can tell."""
    words = _words(name)
    if step := _STEP_WORDS.fullmatch(words):
        return Class(Kind.STEP, step=int(step[1] or -1))
    if kind := _kind_by_words(words):
        return Class(kind)
    if _COMMUNICATION_WORDS.search(words) or _words(category) in ("comm", "communication", "nccl"):
        return Class(Kind.COMMUNICATION, op=op_named(name))
    return Class(Kind.ANNOTATION, role=Role.WAIT if _IDLE_WORDS.search(words) else Role.TENSOR)


def classify_nsight(category: str, name: str) -> Class:
    """As in Kineto, but with no profiler to mark steps, any range named like one may be."""
    known = classify_kineto(category, name)
    if known.kind in (Kind.ANNOTATION, Kind.OPERATOR):
        plain = classify_plain("", name)
        return plain if plain.kind == Kind.STEP else known
    return known


@lru_cache(maxsize=1024)
def op_named(name: str) -> Op:
    """The operation in any of its spellings: AllReduce, all_reduce, _allgather_base..."""
    letters = re.sub(r"[\W_]", "", name[:200].lower())
    return next((op for pattern, op in _OPS if re.search(pattern, letters)), Op.UNKNOWN)


def peer_in_label(name: str) -> int:
    """The peer's place within its group, in "nccl:send 0->1" or "nccl:recv 1<-0"; else -1."""
    match = _PEER.match(name)
    return int(match[1]) if match else -1


@lru_cache(maxsize=256)
def element_bytes(dtype: str) -> int:
    """The size of a tensor element by any of PyTorch's names for its type; 0 if unknown."""
    name = dtype.lower().replace(" ", "").removeprefix("c10::").removeprefix("torch.")
    return 1 if name.startswith(("float8", "float4")) else _ELEMENT_BYTES.get(name, 0)


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name[:200])).lower()


def _kind_by_words(words: str) -> Kind | None:
    # "checkpoint 500" and "load batch 7" are numbered uses of one label.
    words = re.sub(r"( step)? \d+$", "", words) if words[-1:].isdigit() else words
    return next((kind for kind, pattern in _HOST_WORDS if re.search(pattern, words)), None)
