"""A pipeline run pass by pass, in the most obvious way, as a reference for the table's model."""

from functools import cache

import numpy as np


def pipeline_step(work, pause, microbatches, *, gpipe=False, latency=0.0):
    """The length of one step, given each stage's work and the pause with which it opens."""
    stages = len(work)

    def order(stage):
        ahead = microbatches if gpipe else min(stages - stage, microbatches)
        passes = [("F", number) for number in range(ahead)]
        for number in range(microbatches):
            passes.append(("B", number))
            if ahead + number < microbatches:
                passes.append(("F", ahead + number))
        return passes

    orders = [order(stage) for stage in range(stages)]

    @cache
    def end(stage, one):
        position = orders[stage].index(one)
        start = end(stage, orders[stage][position - 1]) if position else pause[stage]
        sender = stage - 1 if one[0] == "F" else stage + 1
        if 0 <= sender < stages:
            start = max(start, end(sender, one) + latency)
        return start + work[stage] / microbatches * (1 if one[0] == "F" else 2) / 3

    return max(end(stage, orders[stage][-1]) for stage in range(stages))


def pipeline_steps(work, pause, microbatches, **settings):
    """From matrices of [step, stage]."""
    pairs = zip(work, pause, strict=True)
    return np.array([pipeline_step(*each, microbatches, **settings) for each in pairs])
