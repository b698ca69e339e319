"""Speed and memory beside the peers. Run `python -m benchmarks` from the repository root."""

import sys
from pathlib import Path

# A borrowed GPU machine may have a copy of the repository and no way to install it.
sys.path.append(str(Path(__file__).parents[1] / "engine"))
