"""One training step as instructions, in an order that the job kernel can run."""

from typing import Any, NamedTuple

from laggard.kernels.simulation import synthetic_job as vm
from laggard.simulate.synthetic import groups as rows
from laggard.simulate.synthetic.groups import Groups
from laggard.simulate.synthetic.spec import Job
from laggard.timeline import schedules
from laggard.timeline.schedules import Pass

# Time in a step, as shares of its forward and backward compute.
_LOAD, _COPY, _OPTIMIZER, _CLIP = 0.005, 0.0005, 0.04, 0.0003
_TRANSFER = {rows.DATA: 0.24, rows.TENSOR: 0.1, rows.CONTEXT: 0.05, rows.EXPERT: 0.1}
# One send, as a share of the forward pass that feeds it.
_SEND = 0.08
_DETAILED_COPY = 0.01
# The kernels of a layer's two halves, and their shares of its time.
_PLAIN_LAYER = ({"attention": 0.4}, {"linear": 0.6})
_DETAILED_LAYER = (
    {"norm": 0.06, "qkv": 0.2, "packed_attention": 0.24},
    {"up": 0.22, "activation": 0.08, "down": 0.2},
)
# The feed-forward kernels that experts replace.
_EXPERTS = {"linear": "expert", "up": "expert_up", "down": "expert_down"}
# Every other kernel is a matrix product.
_OPERATORS = {
    "attention": vm.ATTENTION,
    "packed_attention": vm.ATTENTION,
    "norm": vm.MEMORY_BOUND,
    "activation": vm.MEMORY_BOUND,
}
# Forward and backward alternate, as the kernel expects. Collectives' streams follow.
_SEND_STREAM, _RECV_STREAM, _GROUP_STREAM = (vm.FIRST_STREAM + offset for offset in (0, 2, 4))
CLOCKS = _GROUP_STREAM + rows.LINK


class Instruction(NamedTuple):
    """What every rank of one stage does next. The kernel reads the fields up to `operator`."""

    action: int
    stage: int
    stream: int = 0
    nominal_ns: int = 0
    microbatch: int = 0
    dimension: int = 0
    refers: int = 0
    operator: int = vm.MATMUL
    # The kernel or collective.
    name: str = ""
    backward: bool = False
    peer_stage: int = 0


def build_program(job: Job, groups: Groups) -> list[Instruction]:
    layout = job.layout
    program: list[Instruction] = []
    stages = [_Stage(job, groups, number, program) for number in range(layout.pipeline)]
    orders = [
        schedules.alternating(layout.pipeline, layout.microbatches, layout.chunks, warmup)
        for warmup in schedules.default_warmup(layout.pipeline, layout.chunks)
    ]
    for stage in stages:
        stage.begin()
    for number, work in schedules.in_causal_order(orders, layout.chunks):
        source = schedules.source_of(number, work, layout.pipeline, layout.chunks)
        if source:
            stages[number].receive(stages[source[0]].sends[source[1]])
        stages[number].run(work)
    for stage in stages:
        stage.drain()
    if job.ranks > 1 and (layout.pipeline > 1 or layout.fsdp):
        _clip_gradients(stages, program)
    for stage in stages:
        stage.end()
    return program


def _clip_gradients(stages: list["_Stage"], program: list[Instruction]) -> None:
    posts = [stage.post("all_reduce", rows.WORLD, _CLIP) for stage in stages]
    for stage, post in zip(stages, posts, strict=True):
        program.append(program[post]._replace(action=vm.FINISH, refers=post, microbatch=posts[0]))
        stage.wait(post)


class _Stage:
    """Appends one stage's instructions to the shared program."""

    def __init__(self, job: Job, groups: Groups, number: int, program: list[Instruction]) -> None:
        self.job, self.layout, self.groups = job, job.layout, groups
        self.number, self.program = number, program
        self.sends: dict[Pass, int] = {}
        self.unawaited: list[int] = []
        self.kernels = 0
        self.backward = False
        self.layers = self.layout.layers * self.layout.chunks
        self.layer_passes = self.layers * self.layout.microbatches
        self.halves = _DETAILED_LAYER if self.layout.detailed else _PLAIN_LAYER

    def begin(self) -> None:
        self._add(vm.LOAD, _LOAD)
        self._add(vm.COPY, _DETAILED_COPY if self.layout.detailed else _COPY, operator=vm.HOST_COPY)

    def receive(self, send: int) -> None:
        sent = self.program[send]
        stream = _RECV_STREAM + sent.backward
        here = sent._replace(stage=self.number, peer_stage=sent.stage, stream=stream)
        self.program.append(here._replace(action=vm.RECV, name="recv", refers=send))
        self.wait(len(self.program) - 1)

    def run(self, work: Pass) -> None:
        layout = self.layout
        self.backward = work.direction == "backward"
        # In a pipeline, parameters stay gathered from the first microbatch to the last.
        resharded = layout.pipeline == 1 or (work.microbatch == 0 and not self.backward)
        gathers = layout.fsdp and resharded and self.groups.has(rows.DATA)
        gathered = self._gather() if gathers else 0
        if self.backward:
            self._loss(work)
        for layer in range(layout.layers):
            if gathers:
                self.wait(gathered)
                if layer + 1 < layout.layers:
                    gathered = self._gather()
            halves = (self._attention, self._feed_forward)
            for half in reversed(halves) if self.backward else halves:
                half(work.microbatch)
                self._blocking("all_reduce", rows.TENSOR, 4)
            if self.backward and work.microbatch == layout.microbatches - 1:
                self._reduce_gradients()
        if not self.backward:
            self._loss(work)
        self._send(work)

    def drain(self) -> None:
        self.backward = False
        for pending in self.unawaited:
            self.wait(pending)

    def end(self) -> None:
        if not self.job.run_ahead:
            # The host reads the gradient norm, to skip a step that overflowed.
            self._add(vm.SYNC)
        for site in range(min(self.kernels, vm.PAUSE_SITES) - 1, vm.PAUSE_SITES):
            self._add(vm.PAUSE, refers=site)
        self._add(vm.OPTIMIZE, _OPTIMIZER, name="optimizer", operator=vm.MEMORY_BOUND)
        if self.job.has("evaluation"):
            self._evaluate()
        self._add(vm.SYNC_PREVIOUS if self.job.run_ahead else vm.SYNC)
        self._add(vm.SAVE)
        self._add(vm.END)

    def post(self, name: str, row: int, share: float) -> int:
        # One communicator has one stream, whatever it is used for.
        shared = row == rows.DATA and self.groups.channel[row, 0] == 0
        stream = _GROUP_STREAM + (rows.WORLD if shared else row)
        return self._add(vm.POST, share, name=name, dimension=row, stream=stream)

    def wait(self, instruction: int) -> None:
        self._add(vm.WAIT, refers=instruction)

    def _add(self, action: int, share: float = 0.0, **fields: Any) -> int:
        nominal = round(share * self.job.compute_ms * 1e6)
        self.program.append(
            Instruction(action, self.number, nominal_ns=nominal, backward=self.backward, **fields)
        )
        return len(self.program) - 1

    def _kernel(self, action: int, name: str, share: float, microbatch: int) -> None:
        if 0 < self.kernels < vm.PAUSE_SITES:
            # Later in the step the host is so far ahead that a pause would cost nothing.
            self._add(vm.PAUSE, refers=self.kernels - 1)
        self.kernels += 1
        share *= (2 if self.backward else 1) / (3 * self.layer_passes)
        operator = _OPERATORS.get(name, vm.MATMUL)
        self._add(action, share, name=name, microbatch=microbatch, operator=operator)

    def _in_order(self, half: dict[str, float]) -> list[tuple[str, float]]:
        return list(reversed(half.items()) if self.backward else half.items())

    def _loss(self, work: Pass) -> None:
        """The output layer. At a scale of 1 it takes as long as the rest of the stage."""
        layout = self.layout
        last = (self.number, work.chunk) == (layout.pipeline - 1, layout.chunks - 1)
        if last and self.job.has("loss_layer"):
            share = (2 if self.backward else 1) / (3 * layout.microbatches)
            self._add(
                vm.COMPUTE, share, name="logits", microbatch=work.microbatch, operator=vm.LOSS
            )

    def _evaluate(self) -> None:
        """A forward pass over held-out data, without communication."""
        for _ in range(self.layers):
            for name, share in (self.halves[0] | self.halves[1]).items():
                self._add(
                    vm.COMPUTE, share / (3 * self.layer_passes), name=name, operator=vm.EVALUATION
                )

    def _attention(self, microbatch: int) -> None:
        if not self.backward:
            self._blocking("all_gather", rows.CONTEXT, 2)
        for name, share in self._in_order(self.halves[0]):
            self._kernel(vm.COMPUTE, name, share, microbatch)
        if self.backward:
            self._blocking("reduce_scatter", rows.CONTEXT, 2)

    def _feed_forward(self, microbatch: int) -> None:
        experts = self.groups.has(rows.EXPERT)
        self._blocking("all_to_all", rows.EXPERT, 4)
        for name, share in self._in_order(self.halves[1]):
            if experts:
                self._kernel(vm.EXPERT, _EXPERTS.get(name, name), share, microbatch)
            else:
                self._kernel(vm.COMPUTE, name, share, microbatch)
        self._blocking("all_to_all", rows.EXPERT, 4)

    def _collective(self, name: str, row: int, share: float) -> int:
        post = self.post(name, row, share)
        finish = self.program[post]._replace(action=vm.FINISH, refers=post, microbatch=post)
        self.program.append(finish)
        return post

    def _blocking(self, name: str, row: int, per_layer: int) -> None:
        if self.groups.has(row):
            self.wait(self._collective(name, row, _TRANSFER[row] / (per_layer * self.layer_passes)))

    def _gather(self) -> int:
        return self._collective("all_gather", rows.DATA, _TRANSFER[rows.DATA] / (2 * self.layers))

    def _reduce_gradients(self) -> None:
        name, parts = ("reduce_scatter", 2) if self.layout.fsdp else ("all_reduce", 1)
        share = _TRANSFER[rows.DATA] / (parts * self.layers)
        for row, part in ((rows.DATA, 1.0), (rows.EXPERT_DATA, 0.5)):
            if self.groups.has(row):
                self.unawaited.append(self._collective(name, row, share * part))

    def _send(self, work: Pass) -> None:
        stages = self.layout.pipeline
        position = work.chunk * stages + self.number + (-1 if self.backward else 1)
        if 0 <= position < stages * self.layout.chunks:
            self.sends[work] = self._add(
                vm.SEND,
                _SEND * self.layout.layers / (3 * self.layer_passes),
                name="send",
                dimension=rows.LINK,
                stream=_SEND_STREAM + self.backward,
                peer_stage=position % stages,
            )
            self.unawaited.append(self.sends[work])
