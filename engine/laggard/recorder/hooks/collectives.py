"""Times waits for collectives, sends and receives, by process group.

Methods are wrapped on their class, so aliases that the job bound at import are caught too.
"""

import sys
from typing import Any

from ..clocks import WAITING, Label
from ..files import plain_word
from ..patching import Function, wrap
from ..session import BLOCKED, Active, Session, Tracker
from .streams import SideStreams
from .wrappers import safely, timed

# Names differ among versions of PyTorch.
_LAUNCHES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "gather", "scatter", "barrier"),
    *("allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "_allgather_base"),
    *("all_gather_single", "all_gather_single_coalesced", "reduce_scatter", "_reduce_scatter_base"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced", "alltoall", "alltoall_base"),
    *("reduce_scatter_tensor_coalesced", "all_to_all_single", "_end_coalescing"),
    *("send", "recv", "recv_anysource"),
)
_FUNCTIONAL_LAUNCHES = (
    *("all_reduce", "all_reduce_", "all_gather_into_tensor", "all_gather_into_tensor_out"),
    *("reduce_scatter_tensor", "all_to_all_single", "broadcast", "broadcast_"),
)
_MOST_IN_FLIGHT, _MOST_GROUPS = 10_000, 256
_POLLED = "the job polls for the end of collectives"
# Dropping a library removes its kernels.
libraries: list[Any] = []


class Groups(Tracker):
    """The label of each process group, and of each collective that has not been waited for."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        # By the id of a Work, or the address of a functional collective's result.
        self.in_flight: dict[int, Label] = {}
        self.labels: dict[str, Label] = {}
        # Whether a launch can itself hold up the rank, as a blocking one does on a GPU.
        self.launches_block = False
        self.polls = 0

    def label(self, group: Any) -> Label:
        """`group` is a process group or its name."""
        try:
            name = group if isinstance(group, str) else group.group_name
        except (AttributeError, RuntimeError):
            return BLOCKED
        return self.labels.get(name) or self._add(name)

    def end_step(self) -> None:
        if self.polls > 1:
            self.session.blind_now = _POLLED
        self.polls = 0
        if len(self.in_flight) > _MOST_IN_FLIGHT:
            self.in_flight.clear()

    def _add(self, name: str) -> Label:
        if len(self.labels) >= _MOST_GROUPS:
            return BLOCKED
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        try:
            group = c10d._resolve_process_group(name)
            ranks, description = c10d.get_process_group_ranks(group), group.group_desc
        except Exception:
            ranks, description = [], ""
        word = plain_word(name)
        self.session.groups[word] = {"description": description, "ranks": _as_ranges(ranks)}
        self.labels[name] = Label(WAITING, BLOCKED.depth, word)
        return self.labels[name]


def _as_ranges(ranks: list[int]) -> list[list[int]]:
    """First, last and stride of each run, since a list of the whole job would be long."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and (runs[-1][0] == runs[-1][1] or rank - runs[-1][1] == runs[-1][2]):
            runs[-1][1:] = rank, rank - runs[-1][1]
        else:
            runs.append([rank, rank, 1])
    return runs


def group_label(session: Session, group: Any, *_: Any, **__: Any) -> Label:
    label: Label = session.tracker(Groups).label(group)
    return label


def hook(distributed: Any) -> None:
    if not distributed.is_available():
        return
    for name in _LAUNCHES:
        if hasattr(distributed.ProcessGroup, name):
            wrap(distributed.ProcessGroup, name, _launching)
    wrap(distributed.ProcessGroup, "monitored_barrier", timed(group_label))
    for work in (distributed.Work, *distributed.Work.__subclasses__()):
        if "wait" in vars(work):
            wrap(work, "wait", _waiting)
    wrap(distributed.Work, "is_completed", _polling)
    wrap(sys.modules["torch"]._C.Future, "wait", timed(lambda *_: BLOCKED))


def hook_functional(distributed: Any) -> None:
    """DTensor and compiled graphs call operators, which wait in C++.

    Each gets a kernel that forwards to the composite kernel it replaces.
    """
    if not distributed.is_available():
        return
    torch = sys.modules["torch"]
    library = torch.library.Library("_c10d_functional", "IMPL")
    libraries.append(library)
    _override(library, "wait_tensor", _waiting_for_tensor)
    for name in _FUNCTIONAL_LAUNCHES:
        if hasattr(torch.ops._c10d_functional, name):
            _override(library, name, _launching_functional)
    if hasattr(torch.ops._dtensor, "shard_dim_alltoall"):
        libraries.append(torch.library.Library("_dtensor", "IMPL"))
        _override(libraries[-1], "shard_dim_alltoall", _exchanging_shards)


def _override(library: Any, name: str, make: Any) -> None:
    torch = sys.modules["torch"]
    operator = getattr(getattr(torch.ops, library.ns), name).default
    key = torch._C.DispatchKey.CompositeExplicitAutograd
    if not operator.has_kernel_for_dispatch_key(key):
        raise LookupError(f"{name} has no composite kernel")
    for device in ("CPU", "CUDA"):
        library.impl(name, make(operator._op_dk, key), device)


def _launching(original: Function) -> Function:
    def laggard_launch(group: Any, *args: Any, **kwargs: Any) -> Any:
        if (session := Active.session) is None:
            return original(group, *args, **kwargs)
        groups = session.trackers.get(Groups) or session.tracker(Groups)
        label = groups.label(group)
        if session.on_cuda or groups.launches_block:
            work = _wait(session, label, original, group, *args, **kwargs)
        else:
            work = original(group, *args, **kwargs)
        if work is None:
            groups.launches_block = True
        else:
            groups.in_flight[id(work)] = label
        return work

    return laggard_launch


def _waiting(original: Function) -> Function:
    def laggard_wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        if (session := Active.session) is None:
            return original(work, *args, **kwargs)
        groups = session.trackers.get(Groups) or session.tracker(Groups)
        label = groups.in_flight.pop(id(work), BLOCKED)
        if session.on_cuda:
            return _wait(session, label, original, work, *args, **kwargs)
        # `_wait`, written out, as this is the hottest path.
        before = session.enter(label)
        try:
            return original(work, *args, **kwargs)
        finally:
            if before:
                session.switch(before)

    return laggard_wait


def _wait(session: Session, label: Label, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    aside = session.on_cuda and safely(session, _on_side_stream, label)
    before = None if aside else session.enter(label)
    try:
        return original(*args, **kwargs)
    finally:
        if before:
            session.switch(before)


def _on_side_stream(session: Session, label: Label) -> bool:
    return bool(session.tracker(SideStreams).carries(label))


def _polling(original: Function) -> Function:
    def is_completed(work: Any) -> Any:
        done = original(work)
        if not done and (session := Active.session) is not None and session.on_training_thread():
            session.tracker(Groups).polls += 1
        return done

    return is_completed


def _launching_functional(call: Function, key: Any) -> Function:
    def laggard_launch(*args: Any, **kwargs: Any) -> Any:
        result = call(key, *args, **kwargs)
        if (session := Active.session) is not None:
            groups = session.tracker(Groups)
            groups.in_flight[result.data_ptr()] = groups.label(args[-1])
        return result

    return laggard_launch


def _waiting_for_tensor(call: Function, key: Any) -> Function:
    def laggard_wait(tensor: Any) -> Any:
        if (session := Active.session) is None:
            return call(key, tensor)
        label = session.tracker(Groups).in_flight.pop(tensor.data_ptr(), BLOCKED)
        return _wait(session, label, call, key, tensor)

    return laggard_wait


def _exchanging_shards(call: Function, key: Any) -> Function:
    def laggard_wait(*args: Any) -> Any:
        if (session := Active.session) is None:
            return call(key, *args)
        return _wait(session, group_label(session, args[-1]), call, key, *args)

    return laggard_wait
