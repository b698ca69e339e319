"""Reads what the recorder wrote, without the product's readers."""

import csv
import json
import time


def rows(folder, rank=0):
    found = []
    for path in sorted(folder.glob(f"rank-{rank:05d}-*.csv")):
        with path.open(newline="") as file:
            found += csv.DictReader(file)
    return found


def seconds(row, part):
    return int(row[f"{part}_time_us"]) / 1e6


def status(folder, rank=0):
    try:
        return json.loads((folder / f".rank-{rank:05d}.status").read_text())
    except (OSError, ValueError):
        return {}


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def add_a_twin(folder):
    """Gives rank 0 a peer with the same rows, which one process cannot record at the same time."""
    found = rows(folder)
    with (folder / "rank-00001-twin.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, found[0].keys())
        writer.writeheader()
        writer.writerows(row | {"rank": 1} for row in found)
