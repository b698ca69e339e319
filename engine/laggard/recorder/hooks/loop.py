"""Hooks in the parts of a training loop: loading, backward passes, saving and evaluation."""

import io
import sys
from typing import Any

from ..clocks import COMPUTE, EVALUATION, LOADING, Label
from ..patching import Function, when_imported, wrap
from ..session import COMPUTING, FETCHING, SAVING, Active, Session, Tracker
from .streams import SideStreams
from .wrappers import observed, safely, timed


class Loop(Tracker):
    """Counts backward passes, and tells evaluation from training.

    An evaluation runs from a model's `eval()` to its `train()`. Until then it is only presumed:
    a backward pass in between shows that the time was training, as does one in every step.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.backward_passes = 0
        self.loading = FETCHING
        # A framework that announces its evaluations leaves nothing to presume.
        self.presumes = True
        self.inside_train = False
        self._labels: list[Label] = []
        self._subject: int | None = None
        self._evaluated = self._evaluated_before = False

    def begin_evaluation(self, subject: object) -> None:
        session = self.session
        if not session.evaluating and session.clock.label is COMPUTING:
            self._labels = [Label(COMPUTE, COMPUTING.depth), Label(LOADING, FETCHING.depth)]
            self._subject, self.loading, session.evaluating = id(subject), self._labels[1], True
            session.switch(self._labels[0])

    def end_evaluation(self, subject: object) -> None:
        if self.session.evaluating and id(subject) == self._subject:
            self._evaluated = True
            if not (self.presumes and self._evaluated_before):
                for label in self._labels:
                    label.phase = EVALUATION
            self.resume_training()

    def resume_training(self) -> None:
        session = self.session
        if session.evaluating and not session.clock.label.depth:
            self.loading, session.evaluating = FETCHING, False
            session.switch(COMPUTING)

    def end_step(self) -> None:
        self.resume_training()
        self._evaluated_before, self._evaluated = self._evaluated, False


def install() -> None:
    when_imported("torch.autograd", _hook_backward)
    when_imported("torch.utils.data.dataloader", _hook_loader)
    when_imported("torch.nn.modules.module", lambda m: wrap(m.Module, "train", _changing_mode))
    when_imported("torch.serialization", _hook_save)
    when_imported("torch.distributed.checkpoint", _hook_distributed_save)
    when_imported("safetensors.torch", lambda module: wrap(module, "save_file", timed(saving)))


def saving(session: Session, *_: Any, **__: Any) -> Label:
    return SAVING


def _hook_backward(autograd: Any) -> None:
    wrap(autograd, "_engine_run_backward", observed(before=_before_backward))


def _before_backward(session: Session, outputs: Any, *_: Any, **options: Any) -> None:
    if not session.on_training_thread():
        return
    loop = session.tracker(Loop)
    # `torch.autograd.grad` comes here too, and trains nothing by itself.
    if options.get("accumulate_grad"):
        loop.backward_passes += 1
        loop.resume_training()
        if session.delays:
            session.delays.on_backward()
    if session.on_cuda:
        session.tracker(SideStreams).check_compute_stream()
    elif device := next((each.device for each in outputs if hasattr(each, "device")), None):
        session.note_device(device)


def _hook_loader(module: Any) -> None:
    loading = timed(lambda session, *_: session.tracker(Loop).loading)
    wrap(module._BaseDataLoaderIter, "__next__", loading)
    # Starting the workers, as each epoch does.
    wrap(module.DataLoader, "__iter__", loading)


def _hook_save(serialization: Any) -> None:
    wrap(serialization, "save", timed(_saving_to_file))
    vars(sys.modules["torch"])["save"] = serialization.save


def _saving_to_file(session: Session, obj: Any = None, f: Any = None, *_: Any, **__: Any) -> Any:
    """Pickling a tensor saves it to memory, which is no checkpoint."""
    return None if isinstance(f, io.BytesIO) else SAVING


def _hook_distributed_save(package: Any) -> None:
    saver = package.state_dict_saver
    for name in ("save", "async_save", "save_state_dict"):
        if hasattr(saver, name):
            wrap(saver, name, timed(saving))
            setattr(package, name, getattr(saver, name))


def _changing_mode(original: Function) -> Function:
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def train(self: Any, mode: bool = True) -> Any:
        if is_compiling() or (session := Active.session) is None:
            return original(self, mode)
        loop = session.tracker(Loop)
        if loop.inside_train or not (loop.presumes and session.on_training_thread()):
            return original(self, mode)
        safely(session, _on_mode, self, mode)
        # The call goes on to every submodule.
        loop.inside_train = True
        try:
            return original(self, mode)
        finally:
            loop.inside_train = False

    return train


def _on_mode(session: Session, module: Any, mode: bool) -> None:
    loop = session.tracker(Loop)
    # A wrapper such as DDP and the model inside it share their first parameter.
    subject = next(module.parameters(), None)
    if mode:
        loop.end_evaluation(subject)
    elif module.training and session.last_step is not None:
        loop.begin_evaluation(subject)
