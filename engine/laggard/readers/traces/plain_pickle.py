"""Loads a pickle of lists, dicts, text and numbers. It never imports or calls anything."""

import io
import pickle
from typing import Any

from laggard import limits
from laggard.errors import InputError
from laggard.kernels.parsing.pickle_check import CUT_OFF, NOT_PLAIN, check_pickle
from laggard.readers.files import InputFile

# A dump of 2,000 entries with stack traces holds about 200,000.
MAX_OBJECTS = limits.MAX_DOCUMENT_VALUES


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("it names a Python object")


def load_plain_pickle(file: InputFile) -> Any:
    data = file.read_bytes()
    verdict, position = check_pickle(data, MAX_OBJECTS)
    if verdict == CUT_OFF:
        raise InputError(file.name, "the pickle is cut off")
    if verdict == NOT_PLAIN:
        raise InputError(
            file.name,
            f"refused at byte {position:,}: the pickle is damaged, holds more than plain data, "
            f"or has over {MAX_OBJECTS:,} objects",
        )
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except (pickle.PickleError, ValueError, TypeError, AttributeError, LookupError, EOFError) as e:
        raise InputError(file.name, f"damaged pickle ({e})") from None
