"""A loader yields one name-to-array dict a batch. The files that it reads become part of the cache key."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def load_data(path: str, size: int = 16) -> Iterator[dict[str, Any]]:
    arrays = dict(np.load(path))
    for start in range(0, len(arrays["image"]), size):
        yield {name: array[start : start + size] for name, array in arrays.items()}
