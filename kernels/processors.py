"""The processor that kernels are compiled for, and whose code this one can run."""

import contextlib
import functools
from typing import NamedTuple

import numba
from llvmlite import binding

# What Intel's processors have had since 2013, and AMD's since 2015.
_X86_64_V3 = (
    "+avx,+avx2,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,"
    "+ssse3,+xsave"
)


class Processor(NamedTuple):
    """As LLVM names it."""

    triple: str
    name: str
    features: str

    def environment(self) -> dict[str, str]:
        """The variables that make a new process compile for it."""
        return {"NUMBA_CPU_NAME": self.name, "NUMBA_CPU_FEATURES": self.features}


@functools.cache
def compiled_for() -> Processor:
    """This machine's processor, unless Numba has been told of another."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    return Processor(
        binding.get_process_triple(),
        binding.get_host_cpu_name() if name is None else name,
        _own_features() if features is None else features,
    )


@functools.cache
def runnable() -> list[Processor]:
    """The processors whose code runs here, from the fastest to the most general."""
    own = compiled_for()
    found = [own]
    if set(_X86_64_V3.split(",")) <= set(own.features.split(",")):
        found.append(Processor(own.triple, "x86-64-v3", _X86_64_V3))
    return [*found, Processor(own.triple, "generic", "")]


def family() -> Processor:
    """The processor to compile for when the code must also run on others like this one."""
    return runnable()[1]


def _own_features() -> str:
    features = []
    with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system.
        features = binding.get_host_cpu_features().flatten().split(",")
    if not numba.config.ENABLE_AVX:
        features = [name.replace("+avx", "-avx") for name in features]
    return ",".join(features)
