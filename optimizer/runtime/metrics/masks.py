"""The overlap of two maps of classes."""

from optimizer.runtime import Array, np


def class_overlaps(ours: Array, theirs: Array) -> Array:
    """Return a row for each class that either has: its number, and the pixels of the intersection and of the union.

    A pixel that is negative on either side does not count.
    """
    known = (ours >= 0) & (theirs >= 0)
    ours, theirs = ours[known].astype(int), theirs[known].astype(int)
    size = int(max(ours.max(initial=0), theirs.max(initial=0))) + 1
    shared = np.bincount(ours[ours == theirs], minlength=size)
    either = np.bincount(ours, minlength=size) + np.bincount(theirs, minlength=size) - shared
    return np.column_stack([np.arange(size), shared, either])[either > 0]
