"""What an ingest did, in a line."""

from laggard.ingestion.results import Ingested
from laggard.units import counted


def ingest_text(done: Ingested) -> str:
    if not done.files:
        return "Pulled the telemetry into the lake."
    held = done.files - done.new_files
    text = f"Added {counted(done.new_files, 'file')}"
    text += f"; the lake already held {held:,}." if held else "."
    if done.ranks_seen is None or done.steps is None:
        return text
    return (
        f"{text} Job {done.job} has {counted(done.ranks_seen, 'rank')} and "
        f"{counted(done.steps, 'step')}."
    )
