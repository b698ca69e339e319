"""Damages a file in seeded ways, and requires that it is read or clearly refused."""

import random

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.registry import reader_for


def damaged(content, seed):
    chance, data = random.Random(seed), bytearray(content)
    for _ in range(chance.choice((1, 1, 2, 8))):
        at = chance.randrange(len(data) or 1)
        run = chance.randint(1, 60)
        match chance.randrange(6):
            case 0:
                data[at : at + 1] = chance.randbytes(1)
            case 1:
                del data[at : at + run]
            case 2:
                data[at:at] = data[chance.randrange(len(data) or 1) :][:run]
            case 3:
                data[at : at + run] = chance.choice((b"\xff", b"\0", b"9", b"\n")) * run
            case 4:
                data[at : at + 1] = bytes([data[at] ^ 1 << chance.randrange(8)]) if data else b""
            case _:
                del data[at:]
    return bytes(data)


def outcomes(path, content, rounds, use=list):
    """For each damaged copy that is still recognised: what `use` made of it, and the warnings."""
    read = 0
    for seed in range(rounds):
        path.write_bytes(damaged(content, seed))
        file, context = InputFile(path), ReadContext()
        try:
            if reader := reader_for(file):
                result = use(reader.read(file, context))
                read += 1
                yield result, context.warnings
        except InputError as error:
            assert path.name in str(error) and "\n" not in str(error)
    assert read, "no damaged copy was read, so the fuzzing reached nothing"
