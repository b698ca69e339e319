import json
import random

import pytest

from laggard import limits
from laggard.errors import InputError
from laggard.readers import json_size


def nested(chance, depth):
    if not depth or chance.random() < 0.3:
        return "".join(chance.choices('\\",[]{}a', k=chance.randrange(6)))
    items = [nested(chance, depth - 1) for _ in range(chance.randint(1, 4))]
    return items if chance.random() < 0.5 else {f'"{n},': item for n, item in enumerate(items)}


def values_in(value, depth):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + values_in(item, depth - 1) for item in items) if depth else 0


@pytest.mark.parametrize("depth", [1, 2, 9])
def test_values_are_counted_whatever_the_text_holds(monkeypatch, depth):
    chance = random.Random(depth)
    for _ in range(30):
        document = [nested(chance, 3), 0]
        text, count = json.dumps(document).encode(), values_in(document, depth)
        monkeypatch.setattr(json_size, "_BLOCK_BYTES", chance.randint(1, 20))
        monkeypatch.setattr(limits, "MAX_DOCUMENT_VALUES", count)
        json_size.check_value_count("f", text, depth)
        monkeypatch.setattr(limits, "MAX_DOCUMENT_VALUES", count - 1)
        with pytest.raises(InputError, match="JSON values"):
            json_size.check_value_count("f", text, depth)
