"""Tells the user's functions from library code in a profile recorded with stacks."""

import re
import sys
from typing import NamedTuple

# The profiler gives the line of the `def`, and cuts the import folder off each path.
_FRAME = re.compile(r"(.+)\((\d{1,9})\): (.+)")
_INSTALLED = re.compile(r"(?:site|dist)-packages/|/lib/python[\d.]+/")
# Training frameworks, such as Megatron, are left out: the code that a user can change lies in them.
_LIBRARIES = """
    torch torchvision torchaudio torchdata torchmetrics functorch triton einops apex flash_attn
    transformer_engine numpy scipy pandas polars pyarrow sklearn sympy PIL cv2 matplotlib h5py yaml
    safetensors tokenizers tqdm rich loguru wandb mlflow tensorboard tensorboardX google psutil
    pynvml fsspec s3fs boto3 botocore requests urllib3 filelock typing_extensions laggard
"""
# Nobody trains with these standard modules, but many call a file of their own so.
_USUALLY_THE_USERS = {"code", "test", "trace", "profile", "main", "parser", "tokenize"}
_PACKAGES = (sys.stdlib_module_names - _USUALLY_THE_USERS).union(_LIBRARIES.split())


class PythonFrame(NamedTuple):
    file: str
    line: int
    function: str


def user_frame(name: str) -> PythonFrame | None:
    """The frame in "train.py(27): forward"; None for a built-in, a module or library code."""
    match = _FRAME.fullmatch(name)
    if not match or name.startswith("<"):
        return None
    path = _INSTALLED.split(match[1].replace("\\", "/"))[-1]
    if path.split("/")[0].removesuffix(".py") in _PACKAGES or "torchinductor_" in path:
        return None
    return PythonFrame(match[1], int(match[2]), match[3])
