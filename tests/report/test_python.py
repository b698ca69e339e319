import re

import pytest

import laggard
from support.diagnoses import diagnosis, finding


def test_a_notebook_gets_records_as_rows_and_only_the_first_of_many():
    result = laggard.simulate.pipeline(stages=4, microbatches=100)
    shown = result._repr_html_()
    assert shown.count("<th>microbatch</th>") == 1
    assert shown.count(">forward<") + shown.count(">backward<") == 20
    assert "and 780 more" in shown
    assert "remedies" not in shown


def test_names_stay_text_in_a_notebook():
    shown = diagnosis(finding(hosts=["<img src=x>"]))._repr_html_()
    assert "&lt;img src=x&gt;" in shown
    assert set(re.findall(r"<(\w+)", shown)) <= {"table", "tr", "th", "td", "br"}


def test_a_target_may_be_a_glob_but_not_a_result(tmp_path):
    for rank in range(2):
        (tmp_path / f"{rank}.csv").write_text(f"step,rank,step_time\n0,{rank},1\n")
    found = laggard.diagnose(tmp_path.glob("*.csv"))
    assert found.coverage.ranks_seen == 2
    with pytest.raises(laggard.UsageError, match="not Diagnosis"):
        laggard.whatif(found)
