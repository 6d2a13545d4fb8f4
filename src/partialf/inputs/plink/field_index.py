"""The offsets of the whitespace-separated fields of a text, to convert one column at a time."""

import numpy as np

from partialf.arrays import Floats

# An integer of at most 15 digits is exact in float64.
_MAX_EXACT_DIGITS = 15


class FieldIndex:
    """The `count` fields of the UTF-8 text `content`, which are those of `str.split`.

    Only the requested fields become Python objects, whose creation dominates the time of a split.
    """

    def __init__(self, content: bytes) -> None:
        if not content.isascii():  # Replace non-ASCII whitespace, and validate the encoding.
            content = " ".join(content.decode().split()).encode()
        self._bytes = np.frombuffer(b" %b " % content, np.uint8)
        # The ASCII whitespace codes are 9 to 13 and 28 to 32. The uint8 differences wrap around.
        is_space = (self._bytes - 9 < 5) | (self._bytes - 28 < 5)
        # The offsets precede, in alternation, the start and the stop of each field.
        self._offsets = np.flatnonzero(is_space[1:] != is_space[:-1]).reshape(-1, 2)
        self.count = len(self._offsets)

    def read_strings(self, fields: slice) -> list[str]:
        """Return the text of the fields at the indices `fields`."""
        starts = self._offsets[fields, 0].copy()
        # Each length includes the separator before the field.
        lengths = self._offsets[fields, 1] - starts + 1
        if lengths.max(initial=0) == 2:  # Every field is one character, as in most allele columns.
            return list(self._bytes.take(starts + 1).tobytes().decode())
        byte_indices = (starts + lengths - lengths.cumsum()).repeat(lengths)
        byte_indices += np.arange(len(byte_indices))
        return self._bytes.take(byte_indices).tobytes().decode().split()

    def parse_digits(self, fields: slice) -> Floats | None:
        """Return the values at the indices `fields`, or None unless all are 1 to 15 digits."""
        last_indices = self._offsets[fields, 1].copy()
        lengths = last_indices - self._offsets[fields, 0]
        max_length = lengths.max(initial=0)
        if max_length > _MAX_EXACT_DIGITS:
            return None
        values = np.zeros(len(lengths))
        for exponent in range(max_length):
            digits = self._bytes.take(last_indices - exponent, mode="clip") - ord("0")
            digits *= lengths > exponent
            if digits.max() > 9:
                return None
            values += digits * 10.0**exponent
        return values
