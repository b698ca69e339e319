import random

import msgspec

from laggard.lake import rank_runs


def test_long_lists_of_missing_ranks_come_back_as_they_were():
    chance = random.Random(0)
    for _ in range(40):
        stride, kept = chance.choice((1, 8)), chance.choice((0.3, 0.99, 1))
        ranks = [rank for rank in range(0, 5000 * stride, stride) if chance.random() < kept]
        decoy = f'"missing_ranks":"0:{len(ranks)}:1"'
        text = msgspec.json.encode({"missing_ranks": ranks, "warning": decoy})
        packed = rank_runs.pack(text)
        assert rank_runs.unpack(packed) == text
        assert len(packed) <= len(text) / (1 if kept < 0.5 else 10)
