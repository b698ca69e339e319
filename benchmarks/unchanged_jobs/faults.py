"""Ways for one rank to stop a job."""

import ctypes
import os
import signal
import sys
import threading

import torch
import torch.distributed as dist


def stuck() -> None:
    threading.Event().wait()


def holds_gil() -> None:
    # A function of a PyDLL is called with the GIL held.
    ctypes.PyDLL(None).sleep(3600)


def receives_from_nobody() -> None:
    dist.recv(torch.zeros(1), 0)


def frozen() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def raises() -> None:
    secret = "a local variable"
    raise FloatingPointError(f"the loss is nan after {len(secret)} tries")


def exits() -> None:
    sys.exit(7)


def killed() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def segfaults() -> None:
    ctypes.string_at(0)
