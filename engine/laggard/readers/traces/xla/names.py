"""What the names in an XLA profile mean."""

import re
from functools import lru_cache

from laggard.readers.spans import Kind, Op
from laggard.readers.traces.classify import Class, classify_kineto

# Categories, beside those of Kineto.
OPERATION, STEP, CONTAINER = "xla_op", "xla_step", "gpu_user_annotation"

# An instruction is named after its opcode, or after the JAX primitive that it came from.
_COLLECTIVES = (
    (r"reduce.scatter|psum.scatter|all.reduce.scatter", Op.REDUCE_SCATTER),
    (r"all.reduce|p(sum|mean|max|min)(_invariant|2)?", Op.ALL_REDUCE),
    (r"all.gather(_invariant)?", Op.ALL_GATHER),
    (r"(ragged.)?all.to.all", Op.ALL_TO_ALL),
    (r"collective.permute|ppermute", Op.SEND_RECV),
    (r"collective.broadcast|pbroadcast", Op.BROADCAST),
    (r"async.collective|send|recv|megacore.barrier|barrier.cores", Op.UNKNOWN),
)
_ENDING = r"(?P<part>.start|.done)?(.fusion)?(\.\w+)*( = .*)?"
_CONTROL_FLOW = re.compile(
    r"%?(while|conditional|cond|call|closed_call)(\.\w+)*( = .*)?", re.DOTALL
)
_FRAME = re.compile(r"\$(\S+?):(\d+) (.*)", re.DOTALL)
_LOADER = re.compile(r"(data_?loader|dataset|iterator_ops|\w*dataloading)\.py\(\d+\): __next__")
_SAVE = re.compile(r"(checkpoint_manager|\w*checkpointer)\.py\(\d+\): save")
_CALL = re.compile(r"PjitFunction\((?:jit\()?(.*?)\)+")


@lru_cache(maxsize=2**15)
def collective(instruction: str) -> tuple[Op, str | None] | None:
    """The operation, and "start" or "done" for the halves of an asynchronous one."""
    for pattern, op in _COLLECTIVES:
        if match := re.fullmatch(f"%?({pattern}){_ENDING}", instruction, re.DOTALL):
            return op, match["part"] and match["part"][1:]
    return None


def is_control_flow(name: str) -> bool:
    return _CONTROL_FLOW.fullmatch(name) is not None


def is_bookkeeping(name: str) -> bool:
    """Marks that the runtime leaves by the thousand, and that take no time."""
    return name.startswith(("end: ", "ThreadpoolListener::"))


def frame_name(name: str) -> str:
    """A Python call, `$train.py:12 load` or `$time sleep`, as Kineto spells it."""
    if frame := _FRAME.fullmatch(name):
        return f"{frame[1]}({frame[2]}): {frame[3]}"
    return f"<built-in function {name[1:].rpartition(' ')[2]}>"


def called_function(name: str) -> str | None:
    """The compiled function that a host event calls, as `function_of` gives it."""
    call = _CALL.fullmatch(name)
    return call and re.sub(r"[\W_]", "", call[1])


def function_of(module: str) -> str:
    """`jit_train_step` and `jit_train_step(123)` give `trainstep`."""
    return re.sub(r"^p?jit_|\(\d+\)$|[\W_]", "", module)


def launch_grid(kernel_details: str) -> str:
    grid = re.search(r"\bgrid:(\d+,\d+,\d+)", kernel_details)
    return f"[{grid[1]}]" if grid else ""


def classify_xla(category: str, name: str) -> Class:
    if category == STEP:
        return Class(Kind.STEP)
    if category == OPERATION:
        return Class(Kind.COMPUTE, on_device=True)
    if category.startswith(OPERATION):
        return Class(Kind.COMMUNICATION, on_device=True, op=Op[category.partition(":")[2]])
    if category == "python_function" and _LOADER.fullmatch(name):
        return Class(Kind.DATALOAD)
    if category == "python_function" and _SAVE.fullmatch(name):
        return Class(Kind.CHECKPOINT)
    return classify_kineto(category, name)
