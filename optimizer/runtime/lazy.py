"""numpy, imported when it is first used. A cached run computes nothing, and the import would be a fifth of its time."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["np"]

if TYPE_CHECKING:
    import numpy as np
else:

    class _Numpy:
        def __getattr__(self, name):
            setattr(self, name, found := getattr(import_module("numpy"), name))
            return found

    np = _Numpy()
