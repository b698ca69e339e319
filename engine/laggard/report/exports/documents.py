"""Strict JSON: NaN and infinity become null."""

from typing import Any

import msgspec

_ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


def json_text(value: Any) -> str:
    try:
        return _ENCODER.encode(value).decode()
    except UnicodeEncodeError:
        # File names that are not UTF-8 reach us as lone surrogates.
        return _ENCODER.encode(_well_formed(value)).decode()


def json_document(value: Any, *, one_line: bool = False) -> bytes:
    text = json_text(value)
    return f"{text if one_line else msgspec.json.format(text, indent=2)}\n".encode()


def _well_formed(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(item) for item in value]
    return value
