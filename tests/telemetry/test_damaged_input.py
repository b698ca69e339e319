"""Whatever is done to a file, it is read, or refused with a message."""

from contextlib import suppress

import pytest

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.health.formats import SIGNPOST
from laggard.readers.telemetry import READERS
from support.telemetry import load, save, stored
from support.telemetry_examples import EXAMPLES, damaged


def read(path):
    file = InputFile(path)
    [reader] = [reader for reader in READERS if reader.recognises(file)]
    batches = reader.read(file, ReadContext())
    return sorted(str(row) for batch in batches for row in batch.rows.iter_rows())


def test_every_reader_has_an_example_and_reading_all_twice_adds_nothing(tmp_path):
    paths = [save(tmp_path, text, name) for name, text in EXAMPLES.items()]
    claims = [[reader for reader in READERS if reader.recognises(InputFile(p))] for p in paths]
    storing = [reader for reader in READERS if reader is not SIGNPOST]
    assert sorted(reader.name for [reader] in claims) == sorted(reader.name for reader in storing)
    tables = ("telemetry", "cluster_events", "allocations", "placements", "gpus")
    load(*paths)
    once = [stored(table, "*") for table in tables]
    load(*paths)
    assert all(once) and [stored(table, "*") for table in tables] == once


@pytest.mark.parametrize("name", EXAMPLES)
def test_as_windows_saves_it(tmp_path, name):
    windows = EXAMPLES[name].replace("\n", "\r\n").encode("utf-16")
    assert read(save(tmp_path, windows, "a")) == read(save(tmp_path, EXAMPLES[name], "b")) != []


@pytest.mark.parametrize("name", EXAMPLES)
def test_random_damage_ends_in_rows_or_a_message(tmp_path, name):
    outcomes = 0
    for seed in range(12):
        file = InputFile(save(tmp_path, damaged(EXAMPLES[name], seed)))
        for reader in (reader for reader in READERS if reader.recognises(file)):
            outcomes += 1
            with suppress(InputError):
                list(reader.read(file, ReadContext()))
    assert outcomes


def test_a_long_line_of_bad_labels_is_passed_over_at_once(tmp_path):
    line = "up{" + 'a="b"  ' * 500 + "!} 1\n"
    assert "1 line skipped" in load(save(tmp_path, EXAMPLES["scrape"] + line))


def test_deep_nesting_is_refused(tmp_path):
    text = EXAMPLES["reply"][:-1] + ', "more": ' + "[" * 10**5 + "]" * 10**5 + "}"
    with pytest.raises(InputError, match="nested too deeply"):
        read(save(tmp_path, text))
