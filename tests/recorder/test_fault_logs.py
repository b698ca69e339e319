"""Reads back what Python's `faulthandler` really prints."""

import faulthandler

import pytest

from laggard.readers.rank_status import Status, rank_state


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b" \n"])
def test_a_frame_keeps_its_name_file_and_line(tmp_path, ending):
    log, path = tmp_path / ".rank-00000.faults", "/home/josé/训练.py"
    code = compile("def étape():\n    dump(file, all_threads=False)\nétape()", path, "exec")
    with log.open("w") as file:
        exec(code, {"dump": faulthandler.dump_traceback, "file": file})
    log.write_bytes(log.read_bytes().replace(b"\n", ending))
    status = Status(rank=0, state="running", step=3, waits=0, phase="compute", cuda=False)
    state = rank_state(log.with_suffix(".status"), status)
    assert (state.state, state.frames[0]) == ("terminated", ("étape", path, 2))
