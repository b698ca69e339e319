"""Remembers when ranks were late, to tell a lasting fault from rotating or periodic lateness."""

import msgspec
import numpy as np

from laggard.analysis.diagnosis import thresholds
from laggard.analysis.diagnosis.excess.spikes import exact_interval
from laggard.operations.watch.steps import BLOCK_STEPS

LASTING_STEPS = 2 * BLOCK_STEPS
# One rank may recover just as another falls behind, as when a restart moves a bad machine. So a
# single earlier turn delays an alert to this many steps at most.
_LONGEST_DOUBT = 4 * BLOCK_STEPS
_FEWEST_EARLIER_TURNS = 2
_RECENT_STEPS = 10 * BLOCK_STEPS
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


def remember(episodes: list[Episode], seen: Episode) -> list[Episode]:
    """Merges `seen` into the episodes that it continues, and adds one for its remaining ranks.

    Returns every episode that was extended or added.
    """
    new, own = set(seen.ranks), []
    for known in episodes:
        if known.last + 1 >= seen.first and not new.isdisjoint(known.ranks):
            known.last = max(known.last, seen.last)
            new.difference_update(known.ranks)
            own.append(known)
    if new:
        own.append(Episode(sorted(new), seen.first, seen.last, seen.first_step))
        episodes[:] = sorted([*episodes, own[-1]], key=lambda each: each.last)[-_REMEMBERED:]
    return own


def steps_to_last(episodes: list[Episode], episode: Episode) -> float:
    """For how many steps the episode's ranks must stay late before an alert names them."""
    turns = _turns_before(episodes, episode)
    pauses = _pauses_before(episodes, episode)
    lengths = sorted(each.length for each in turns)
    # Turns differ in length, but the longest may have been a real fault that has ended.
    if len(turns) >= _FEWEST_EARLIER_TURNS:
        longest = thresholds.ALIKE**2 * lengths[-2]
    else:
        longest = min(thresholds.ALIKE * sum(lengths), _LONGEST_DOUBT)
    paused = thresholds.ALIKE * max((each.length for each in pauses), default=0)
    return max(longest, paused, LASTING_STEPS)


def ranks_take_turns(episodes: list[Episode], now: int) -> bool:
    recent = (episode for episode in episodes if episode.last + _RECENT_STEPS >= now)
    return any(len(_turns_before(episodes, each)) >= _FEWEST_EARLIER_TURNS for each in recent)


def _turns_before(episodes: list[Episode], episode: Episode) -> list[Episode]:
    """The episodes of other ranks that have lately ended, one after another.

    Ranks that recovered at the same moment, as when a host is repaired, are one turn.
    """
    turns, begun = list[Episode](), episode.first
    for earlier in sorted(episodes, key=lambda each: -each.last):
        if earlier.last + _RECENT_STEPS < begun:
            break
        if earlier.last + BLOCK_STEPS <= episode.last:
            begun = min(begun, earlier.first)
            apart = not turns or turns[-1].last - earlier.last >= BLOCK_STEPS
            if apart and set(earlier.ranks).isdisjoint(episode.ranks):
                turns.append(earlier)
    return turns


def _pauses_before(episodes: list[Episode], episode: Episode) -> list[Episode]:
    """The earlier episodes of the same ranks, if they recur at a fixed interval."""
    own = [each for each in episodes if each.ranks == episode.ranks and each.last < episode.first]
    if len(own) < 2:
        return []
    steps = np.arange(min(each.first for each in own), episode.first + 1)
    late = steps == episode.first
    for each in own:
        late[each.first - steps[0] : each.last + 1 - steps[0]] = True
    return own if exact_interval(steps, late) else []
