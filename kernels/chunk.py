"""A matrix that several kernels read. It is copied to a GPU once, and only results return."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from laggard.kernels import devices
from laggard.kernels.primitives.arguments import Array, library_of, on_gpu

Results = tuple[Any, ...]


class Chunk:
    """`passes` names the kernels that are expected to read it, from which `auto` decides.

    `device` defaults to the one of `devices.preferring`. The values must not change meanwhile.
    """

    def __init__(self, values: Array, passes: Sequence[str], device: str | None = None) -> None:
        self._values, self._device = values, device or devices.preferred()
        devices.check_device_name(self._device)
        wanted = devices.wants_gpu(self._device, values, passes)
        self._on_gpu: bool = wanted and values.size > 0
        self._copy: Array = None

    def skew(self, columns: Array | slice = slice(None)) -> Results:
        """`kernels.skew` of some columns."""
        from laggard.kernels.spread.skew_of_rows import Skew, skew

        def compute(values: Array, device: str) -> Results:
            chosen = columns if isinstance(columns, slice) else library_of(values).asarray(columns)
            return skew(values[:, chosen], device=device)

        return Skew(*self._run("skew", compute))

    def best_runs(self, baseline: Array, allowance: Array, cap: Array) -> Results:
        """As in `spread.runs`."""
        return self._scan("best_runs", baseline, allowance, cap)

    def cells_above(self, limit: Array) -> Results:
        """As in `spread.runs`."""
        return self._scan("cells_above", limit)

    def worst_quantile(self, window: int, level: float, first: int) -> Results:
        """Each row's highest rolling quantile from step `first` on, or -inf, and its first step."""
        from laggard.kernels.quantiles.rolling import rolling_quantiles

        def compute(values: Array, device: str) -> Results:
            rolled = rolling_quantiles(values, window, level, device=device)[:, first:]
            rolled = library_of(values).fmax(rolled, -np.inf, out=rolled)
            return rolled.max(axis=1), rolled.argmax(axis=1) + first

        return self._run("rolling_quantiles", compute)

    def last_quantiles(self, window: int, levels: Sequence[float]) -> Array:
        """[quantile, row] of each row's last window."""
        from laggard.kernels.quantiles.rolling import rolling_quantiles

        def compute(values: Array, device: str) -> Results:
            rolled = rolling_quantiles(values[:, -window:], window, levels, device=device)
            return (rolled[:, :, -1].copy(),)

        return self._run("rolling_quantiles", compute)[0]

    def _scan(self, name: str, *vectors: Array) -> Results:
        def compute(values: Array, _: str) -> Results:
            from laggard.kernels.spread import runs

            home: Any = runs
            if on_gpu(values):
                from laggard.kernels.cuda import launch as home
            return tuple(getattr(home, name)(values, *vectors))

        return self._run(name, compute)

    def _run(self, kernel: str, compute: Callable[[Array, str], Results]) -> Results:
        def cpu() -> Results:
            self._on_gpu, self._copy = False, None
            return compute(self._values, "cpu")

        def cuda() -> Results:
            import cupy

            if self._copy is None:
                self._copy = cupy.asarray(self._values)
            return tuple(result.get() for result in compute(self._copy, "cuda"))

        if not self._on_gpu:
            return cpu()
        return devices.try_gpu(self._device, kernel, self._values.dtype.name, cpu=cpu, cuda=cuda)
