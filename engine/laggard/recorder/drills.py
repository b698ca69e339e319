"""Plants a drill's delay in the steps of one rank."""

import time

from .settings import Drill


class Delays:
    """Spreads the delay over the step's backward passes, as a slow device would.

    In one piece between steps, it could hide in a pipeline's bubble.
    """

    def __init__(self, drill: Drill) -> None:
        self._drill = drill
        self._passes, self._usual_passes = 0, 1
        self._left_s = 0.0
        self._planted_ns = 0

    def before_step(self, number: int) -> None:
        self._left_s = self._drill.delay_s if self._drill.covers(number) else 0.0
        if not self._usual_passes:
            self._laggard_drill(self._left_s)

    def on_backward(self) -> None:
        self._laggard_drill(self._left_s / max(1, self._usual_passes - self._passes))
        self._passes += 1

    def end_step(self) -> int:
        """The nanoseconds that were planted in the step."""
        planted, self._planted_ns = self._planted_ns, 0
        self._usual_passes, self._passes = self._passes, 0
        return planted

    def _laggard_drill(self, seconds: float) -> None:
        """Named so that a profile's stacks say what it is."""
        if seconds > 0:
            began = time.perf_counter_ns()
            time.sleep(seconds)
            slept_ns = time.perf_counter_ns() - began
            self._left_s -= slept_ns / 1e9
            self._planted_ns += slept_ns
