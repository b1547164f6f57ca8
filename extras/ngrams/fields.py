"""Many lines of text as arrays: where their fields lie, and each one's hash or number.

An LM has tens of millions of fields, and a Python object for each would take most of a minute.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_PLACES = 128
_LONGEST_NUMBER = 64
_IS_SPACE = np.array([bytes([byte]).isspace() for byte in range(256)])  # a no-break one is not
# A field's hash is the sum of a random number for each of its bytes at its place (tabulation).
_RANDOM = np.frombuffer(hashlib.shake_128(b"n-grams").digest(8 * 256 * _PLACES), "<u8")
_TABLE = (_RANDOM.reshape(_PLACES, 256) * ~_IS_SPACE).ravel()


def hash_of(field: bytes) -> int:
    return sum(_TABLE.data[256 * (place % _PLACES) + x] for place, x in enumerate(field)) % 2**64


class Fields(NamedTuple):
    data: np.ndarray  # of bytes
    starts: np.ndarray  # of each field, as are the next two
    sizes: np.ndarray
    hashes: np.ndarray
    firsts: np.ndarray  # for each line, the number of its first field
    counts: np.ndarray  # and how many it has

    def text(self, field: int) -> bytes:
        return self.data[self.starts[field] :][: self.sizes[field]].tobytes()

    def numbers(self, fields: np.ndarray) -> np.ndarray:
        """Raises ValueError for any that is not one."""
        sizes = self.sizes[fields]
        if (width := sizes.max(initial=1)) > _LONGEST_NUMBER:
            raise ValueError
        cut = sliding_window_view(self.data, width)[self.starts[fields]]
        return (cut * (np.arange(width) < sizes[:, None])).view(f"S{width}")[:, 0].astype(float)


def split(text: bytes) -> Fields:
    data = np.frombuffer(text.removesuffix(b"\n") + b"\n" + b" " * _LONGEST_NUMBER, "u1")
    starts, ends = np.flatnonzero(np.diff(_IS_SPACE.take(data), prepend=True)).reshape(-1, 2).T
    origins = np.append(0, starts)
    places = np.arange(len(data)) - origins.repeat(np.diff(origins, append=len(data)))
    hashes = np.add.reduceat(_TABLE.take((places & (_PLACES - 1)) * 256 + data), starts)
    bounds = np.append(0, starts.searchsorted(np.flatnonzero(data == ord("\n"))))
    return Fields(data, starts, ends - starts, hashes, bounds[:-1], np.diff(bounds))
