"""Everything that happened during one step."""

from laggard.analysis.step.story import StepStory, step_story
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake


def step(target: Target, number: int, *, lake: Lake | Location | None = None) -> StepStory:
    """One step's critical path, waits, telemetry and events, beside those of a normal step."""
    return step_story(resolve(target, lake=lake), number)
