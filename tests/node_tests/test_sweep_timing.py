import pytest

torch = pytest.importorskip("torch")
from laggard.operations.sweep import loads  # noqa: E402


@pytest.mark.parametrize("faulty", [False, True])
def test_only_the_all_reduces_are_timed_and_their_sums_are_checked(monkeypatch, faulty):
    """On a clock that an all-reduce moves by 1 s, and a fill or a check by far more."""
    now, members, size = [0.0], 3, 4000

    def costly(method):
        def call(tensor, *arguments):
            now[0] += 100
            return method(tensor, *arguments)

        return call

    def all_reduce(tensor, **_):
        if len(tensor) == size // 4:
            now[0] += 1
            # The other ranks start from zero, and then hold what this one does.
            tensor *= members if all_reduce.calls % 4 else 1
            tensor[7] += faulty
            all_reduce.calls += 1

    all_reduce.calls = 0
    monkeypatch.setattr(loads.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(loads.dist, "all_reduce", all_reduce)
    monkeypatch.setattr(loads.dist, "get_world_size", lambda group: members)
    monkeypatch.setattr(loads.dist, "get_rank", lambda group: 0)
    for name in ("fill_", "ne"):
        monkeypatch.setattr(torch.Tensor, name, costly(getattr(torch.Tensor, name)))
    rates, correct = loads.all_reduce_rates(torch.device("cpu"), None, size, 8)
    assert rates == pytest.approx([size * 2 * (members - 1) / members / 1e9] * 2)
    assert correct != faulty
