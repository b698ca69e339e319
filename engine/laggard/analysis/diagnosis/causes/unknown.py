"""Time that is plainly lost, where the input cannot say to what."""

from typing import TYPE_CHECKING

from laggard.analysis.diagnosis.causes.cause import (
    ANY_FAULT,
    PLACE,
    Cause,
    Explanation,
    Repair,
)
from laggard.analysis.diagnosis.excess.shapes import (
    Excess,
    Shape,
)
from laggard.analysis.diagnosis.layout import follows_the_layout

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.evidence import Evidence


def _explain(excess: Excess, evidence: "Evidence") -> Explanation:
    if excess.shape is Shape.TRANSFER and excess.interval:
        return Explanation(
            "likely",
            "Check whether those steps are meant to communicate more.",
            "They recur at a fixed interval, as with gradient accumulation or evaluation.",
        )
    if excess.shape is Shape.TRANSFER:
        action = "Record wait_time and gc_time, to tell the network from a pause."
        return Explanation("likely", action, "The time is in none of the parts that were recorded.")
    if excess.shape is Shape.SCATTERED:
        action = f"Look at what {PLACE} did in those steps, such as saving or evaluating."
        return Explanation("likely", action, "It is too rare to suggest a broken machine.")
    if not excess.keeps_to_its_ranks:
        return Explanation(
            "likely",
            "No one rank is to blame. Look at what was different in those steps: input sizes, code "
            "or power limits.",
        )
    if follows_the_layout(excess, evidence):
        return Explanation(
            "likely",
            f"If the job is a pipeline, add a stage column to the table, since {PLACE} may only be "
            "its heaviest stage. If not, profile a few steps before blaming the machine.",
            "These ranks lie regularly in the job and are slower throughout. More work, as in a "
            "pipeline's heavy stage, would look the same as slow machines. The cost is that of "
            "slow machines, and its range reaches down to what even stages would save.",
        )
    return Explanation(
        "likely",
        f"Profile {PLACE} beside a peer, with record_shapes=True, before blaming the machine.",
        "Too few of its kernels match its peers' to compare." if evidence.kernels else "",
    )


CAUSE = Cause(
    name="unknown",
    title="cause unknown",
    explain=_explain,
    host_at_fault="maybe",
    own_time=("bubbles", "productive"),
    details=ANY_FAULT,
    repair=Repair(
        "investigate",
        "An engineer's time.",
        "The cause is not known, so the gain is an upper bound.",
    ),
    vague=True,
)
