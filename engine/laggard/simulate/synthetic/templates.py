"""Turns text with `<field>` holes into what the formatting kernel takes."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from laggard.kernels.simulation import fill_templates as filling


class Formatter:
    """Formats rows whose columns are `styles`' fields. A text field indexes `texts`."""

    def __init__(
        self, templates: Sequence[str], styles: Mapping[str, int], texts: Sequence[str]
    ) -> None:
        hole = re.compile(f"<({'|'.join(styles)})>")
        columns = {name: column for column, name in enumerate(styles)}
        encoded = [text.encode() for text in texts]
        widest_text = max(map(len, encoded), default=0)
        pieces, piece_bounds, sizes = [], [0], []
        for template in templates:
            parts = hole.split(template)
            fields = [(styles[name], columns[name]) for name in parts[1::2]]
            for text, field in zip(parts[::2], [*fields, (filling.NOTHING, 0)], strict=True):
                pieces.append((len(encoded), *field))
                encoded.append(text.encode())
            piece_bounds.append(len(pieces))
            widths = (
                widest_text if style == filling.TEXT else filling.MAX_NUMBER_BYTES
                for style, _ in fields
            )
            sizes.append(len(template.encode()) + sum(widths))
        # The last entry serves rows that chose template -1.
        self._sizes = np.array([*sizes, 0])
        self._templates = filling.Templates(
            np.frombuffer(b"".join(encoded), np.uint8),
            np.cumsum([0, *map(len, encoded)]),
            np.array(pieces, np.int64),
            np.array(piece_bounds, np.int64),
        )

    def format(self, chosen: NDArray[np.int64], values: NDArray[np.int64]) -> bytes:
        out = np.empty(self._sizes[chosen].sum(), np.uint8)
        return out[: filling.fill_templates(self._templates, chosen, values, out)].tobytes()
