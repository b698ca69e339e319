"""Remembers when ranks were late, to tell a lasting fault from turns and from periodic pauses."""

import msgspec
import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess.spikes import exact_interval
from laggard.operations.watch.steps import BLOCK_STEPS

LASTING_STEPS = 2 * BLOCK_STEPS
# One rank may recover just as another falls behind, as when a restart moves a bad machine. So a
# single handover delays an alert to this many steps at most.
_LONGEST_DOUBT = 4 * BLOCK_STEPS
_HANDOVERS_OF_TURNS = 2
_REMEMBERED = 32


class Episode(msgspec.Struct):
    """A stretch in which some ranks were late. `first` and `last` count the steps judged."""

    ranks: list[int]
    first: int
    last: int
    # The job's own number for the first.
    first_step: int

    @property
    def length(self) -> int:
        return self.last + 1 - self.first


def remember(episodes: list[Episode], seen: Episode) -> Episode:
    """Adds it, or extends the one that it continues. Returns the whole episode."""
    for known in episodes:
        if known.last + 1 >= seen.first and not set(known.ranks).isdisjoint(seen.ranks):
            known.ranks, known.last = (
                sorted({*known.ranks, *seen.ranks}),
                max(known.last, seen.last),
            )
            return known
    episodes[:] = sorted([*episodes, seen], key=lambda each: each.last)[-_REMEMBERED:]
    return seen


def steps_to_last(episodes: list[Episode], episode: Episode) -> float:
    """For how long its ranks must stay late before they are named."""
    turns = _turns_before(episodes, episode)
    pauses = _pauses_before(episodes, episode)
    longest = thresholds.ALIKE * max((each.length for each in turns + pauses), default=0)
    if len(turns) < _HANDOVERS_OF_TURNS and not pauses:
        longest = min(longest, _LONGEST_DOUBT)
    return max(longest, LASTING_STEPS)


def ranks_take_turns(episodes: list[Episode], since: int) -> bool:
    recent = (episode for episode in episodes if episode.last >= since)
    return any(len(_turns_before(episodes, each)) >= _HANDOVERS_OF_TURNS for each in recent)


def _turns_before(episodes: list[Episode], episode: Episode) -> list[Episode]:
    """The episodes of other ranks that each ended about when the next began."""
    turns = [episode]
    for earlier in sorted(episodes, key=lambda each: -each.first):
        handed_over = abs(turns[-1].first - earlier.last) <= BLOCK_STEPS
        others = set(earlier.ranks).isdisjoint(turns[-1].ranks)
        ended = earlier.first < turns[-1].first and earlier.last < turns[-1].last
        if handed_over and others and ended:
            turns.append(earlier)
    return turns[1:]


def _pauses_before(episodes: list[Episode], episode: Episode) -> list[Episode]:
    """The earlier episodes of the same ranks, if all of them keep a beat."""
    own = [each for each in episodes if each.ranks == episode.ranks and each.last < episode.first]
    if len(own) < 2:
        return []
    steps = np.arange(min(each.first for each in own), episode.first + 1)
    late = steps == episode.first
    for each in own:
        late[each.first - steps[0] : each.last + 1 - steps[0]] = True
    return own if exact_interval(steps, late) else []
