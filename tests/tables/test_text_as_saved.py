import gzip
from datetime import UTC, datetime

import polars as pl
import pytest

from laggard.errors import InputError, UsageError
from laggard.readers.base import ReadContext, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.tables.hosts import read_hosts
from laggard.readers.text.delimited import LINE, DelimitedRows
from laggard.readers.text.header import column_name, find_header
from laggard.readers.text.lines import head_text, read_lines, text_blocks
from laggard.readers.text.numbers import Numbers
from laggard.readers.text.problems import Problems
from laggard.readers.text.times import Times

CLEAN = "n,name,size\n1,é,1234.5\n2,b,0.25\n"
ROWS = [(1, "é", 1234.5), (2, "b", 0.25)]
MOMENT = int(datetime(2026, 3, 14, 15, 9, 26, tzinfo=UTC).timestamp()) * 10**9


def saved(tmp_path, content):
    path = tmp_path / "input"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return InputFile(path)


def table(tmp_path, content, block_bytes=2**20, **options):
    file, context = saved(tmp_path, content), ReadContext(ReadOptions(**options))
    header = find_header(head_text(file), lambda names: {"n", "size"} <= set(names))
    types = {"n": pl.Int64, "name": pl.String, "size": pl.Float64}
    rows = []
    with Problems(file, context) as problems:
        numbers = Numbers(problems)
        for frame in DelimitedRows(header, problems, types.get, block_bytes):
            columns = numbers.integers(frame, "n"), frame["name"], numbers.floats(frame, "size")
            rows += zip(*columns, strict=True)
    return rows, context.warnings


def times(tmp_path, cells, **options):
    context = ReadContext(ReadOptions(**options))
    frame = pl.DataFrame({"t": cells}).with_row_index(LINE, 2)
    with Problems(saved(tmp_path, ""), context) as problems:
        return Times(problems).parse(frame, "t").to_list(), context.warnings


@pytest.mark.parametrize("block_bytes", [7, 2**20])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        *(CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", ",\n", "\n\n", "\n  \n")),
        *(CLEAN.replace(",", mark) for mark in (";", "\t", "|", ", ", " , ", "   ")),
        gzip.compress(CLEAN.encode(), mtime=0),
        "Sizes, by n\n\n" + CLEAN + ",,\n",
        "sep=,\n" + CLEAN,
        "```csv\n" + CLEAN + "```\n",
        "| n | name | size |\n|---|---|---|\n| 1 | é | 1234.5 |\n| 2 | b | 0.25 |\n",
        " N ,Name,SIZE\n1.0,\x1b[31mé\x1b[0m,1.2345E+3\n# note, a, b\n\uff12,b\0,.25\n",
        '"n","name","size"\n"1","é","1,234.5"\n"2", "b", "0.25"\n',
        "n;name;size\n1;é;1.234,5\n2;b;0,25\n",
        "n;name;size\n1;é;1\u00a0234,5\n2;b;0,25\n",
        "n,name,size\n1,é,1234.5\n\ufeffn,name,size\n2,b,0.25\n",
        "n,name,size\n1,é,1234.5\nsize,n,name\n0.25,2,b\n",
    ],
)
def test_every_way_of_saving_reads_the_same(tmp_path, content, block_bytes):
    assert table(tmp_path, content, block_bytes) == (ROWS, [])


def test_a_number_that_reads_two_ways_is_refused_until_told(tmp_path):
    content = "n;name;size\n1;a;7\n2;b;1,234\n"
    with pytest.raises(InputError, match=r"line 3: '1,234' .* --decimal"):
        table(tmp_path, content)
    assert table(tmp_path, content, decimal=",")[0][1] == (2, "b", 1.234)
    assert table(tmp_path, content, decimal=".")[0][1] == (2, "b", 1234)
    with pytest.raises(InputError, match=r"line 2: '1\.000'"):
        table(tmp_path, "n;name;size\n1.000;a;7\n")


def test_wrong_cells_and_lines_are_counted_with_their_place(tmp_path):
    rows, warnings = table(tmp_path, "n,name,size\n1,a,about 3\n2,b\n3,c,4,5\n4.5,d,n/a\n")
    assert rows == [(1, "a", None), (None, "d", None)]
    assert "2 lines skipped" in warnings[0] and "line 3: '2,b'" in warnings[0]
    assert "line 5: '4.5'" in warnings[1]
    assert "1 line with a size that is not a number (line 2: 'about 3')" in warnings[2]


def test_a_short_and_a_long_line_do_not_cancel_out(tmp_path):
    rows, warnings = table(tmp_path, "n,name,size\n1,a,1\n2,b\n3,c,4,5\n")
    assert rows == [(1, "a", 1)] and "2 lines skipped" in warnings[0]


def test_quotes_hold_line_breaks_but_a_bare_quote_swallows_nothing(tmp_path):
    rows, _ = table(tmp_path, 'n,name,size\n1,"a\nb ""c""",1\n2,"d,2\n3,e,3\n4,5" f,4\n')
    assert rows == [(1, 'a\nb "c"', 1), (2, '"d', 2), (3, "e", 3), (4, '5" f', 4)]


def test_a_last_number_that_lost_digits_is_dropped(tmp_path):
    whole = "n,name,size\n" + "1,a,1.250\n" * 30
    rows, warnings = table(tmp_path, whole + "2,a,1.2")
    assert len(rows) == 30 and "half written" in warnings[0]
    assert len(table(tmp_path, whole + "2,a,1.200")[0]) == 31


def test_cut_off_compressed_text_keeps_its_whole_lines(tmp_path):
    lines = [f"line number {n}" for n in range(5000)]
    file, context = saved(tmp_path, gzip.compress("\n".join(lines).encode())[:-900]), ReadContext()
    read = pl.concat(read_lines(file, context))["text"].to_list()
    assert len(read) > 4000 and read == lines[: len(read)]
    assert "cut off" in context.warnings[0]


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.limits.MAX_RECORD_BYTES", 100)
    with pytest.raises(InputError, match="line 2 is over the limit"):
        list(text_blocks(saved(tmp_path, "a\n" + "b" * 999), ReadContext(), 50))


@pytest.mark.parametrize("cell", ["Step Time (µs)", "stepTimeUs", " step.time [US]"])
def test_column_names_have_one_spelling(cell):
    assert column_name(cell) == "step_time_us"


@pytest.mark.parametrize(
    ("cell", "extra_ns"),
    [
        ("2026-03-14T15:09:26Z", 0),
        ("2026-03-14 20:39:26.123456789+05:30", 123456789),
        ("2026-03-14T11:09:26,5-0400", 500_000_000),
        ("2026/03/14 15:09:26.696 UTC", 696_000_000),
        ("2026-03-14 16:09:26 +0100 CET", 0),
        ("20260314T150926Z", 0),
        ("14.03.2026 15:09:26 GMT", 0),
        ("3/14/2026 3:09:26 PM UTC", 0),
        ("14-Mar-26 15:09:26Z", 0),
        ("March 14, 2026 15:09:26 UTC", 0),
        ("Sat, 14 Mar 2026 15:09:26 +0000", 0),
        ("Sat Mar 14 15:09:26 UTC 2026", 0),
        (f"{MOMENT // 10**9}.123456789", 123456789),
        (f"{MOMENT // 10**9},25", 250_000_000),
        (f"{MOMENT // 10**6}", 0),
        (f"{MOMENT + 1}", 1),
        (f"{MOMENT / 1e9:.9e}", 0),
        (MOMENT / 1e9 + 0.000123, 123_000),
        (MOMENT // 1000, 0),
    ],
)
def test_spellings_of_one_moment(tmp_path, cell, extra_ns):
    assert times(tmp_path, [cell]) == ([MOMENT + extra_ns], [])


def test_times_without_a_zone_say_what_was_assumed(tmp_path):
    values, warnings = times(tmp_path, ["2026-03-14 15:09:26"])
    assert values == [MOMENT] and "read as UTC" in warnings[0]
    for zone in ("America/New_York", "-04:00"):
        assert times(tmp_path, ["2026-03-14 11:09:26"], timezone=zone) == ([MOMENT], [])
    assert "repeats" in times(tmp_path, ["2026-10-25 02:30"], timezone="Europe/Paris")[1][0]
    with pytest.raises(UsageError, match="Mars"):
        times(tmp_path, ["2026-03-14 11:09:26"], timezone="Mars")


def test_a_date_that_reads_two_ways_is_refused_until_told(tmp_path):
    with pytest.raises(InputError, match=r"line 2: '01/02/2026' .* --date-order"):
        times(tmp_path, ["01/02/2026"])
    assert (
        times(tmp_path, ["01/02/2026"], date_order="dmy")[0] == times(tmp_path, ["2026-02-01"])[0]
    )


def test_each_unix_time_has_its_own_unit(tmp_path):
    cells = [MOMENT // scale for scale in (10**9, 10**6, 10**3, 1)]
    assert times(tmp_path, cells)[0] == times(tmp_path, list(map(str, cells)))[0] == [MOMENT] * 4


def test_spreadsheet_leftovers_do_not_pass_in_silence(tmp_path):
    assert "a spreadsheet's day numbers" in times(tmp_path, ["45720.41"])[1][0]
    assert "line 2: '#DIV/0!'" in table(tmp_path, "n,name,size\n#DIV/0!,a,1\n")[1][0]


def test_impossible_times_are_null_and_counted(tmp_path):
    cells = [
        "9999-01-01T00:00:00Z",
        "2026-02-30 10:00Z",
        "2026-01-01 25:00Z",
        "soon",
        "1e99",
        "N/A",
    ]
    values, warnings = times(tmp_path, cells)
    assert values == [None] * 6 and "5 lines" in warnings[0]


@pytest.mark.parametrize(
    "content",
    ["rank,host,gpu\n0,a,0\n1,b,\n", "GPU;Host Name;Rank\r\n0;a;0\r\n;b;1", "0,a,0\n1,b,"],
)
def test_hosts_table(tmp_path, content):
    assert read_hosts(saved(tmp_path, content).path) == {0: ("a", 0), 1: ("b", None)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("rank,host\n0,a\n0,b\n", "line 3: '0' is a rank that was placed before"),
        ("rank,host\n0,a\nx,b\n", "line 3: 'x'"),
        ("rank,host\n-1,a\n", "line 2"),
        ("rank,host\n0,\n", "without a host"),
        ("rank,host\n", "no rows"),
        ("", "columns rank, host"),
    ],
)
def test_a_flawed_hosts_table_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_hosts(saved(tmp_path, content).path)


@pytest.mark.parametrize("below", ["", "\n", "\n\n"])
def test_a_row_of_totals_is_not_data(tmp_path, below):
    rows, [warning] = table(tmp_path, "name,n,size\né,1,1234.5\nb,2,0.25\nTotal,3,1234.75" + below)
    assert rows == ROWS and "a row of totals (line 4" in warning


def test_a_bad_cell_is_quoted_without_its_credentials(tmp_path):
    _, [warning] = table(tmp_path, CLEAN + "3,c,https://me:hunter2@host/x?key=hunter2\n")
    assert "'https://host/x'" in warning and "hunter2" not in warning
