"""Seeded inputs that a model accepts, with its outputs for them, to show that a changed model computes the same."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from calibration.graphs.session import Session
from optimizer.core.tensors import feeds
from optimizer.runtime import Feed, Signature


def find(model: Path, inputs: Signature, shapes: Mapping[str, Sequence[int]] | None = None) -> tuple[Feed, Feed] | None:
    """Return inputs and outputs. None if ONNX Runtime cannot load the model, or if it takes no inputs tried."""
    known = [feeds.random_feed(inputs, shapes, np.random.default_rng(0))] if shapes else []
    try:
        session = Session(model)
    except Exception as error:
        print(f"ONNX Runtime cannot load the model: {error}")
        return None
    for feed in chain(known, feeds.trial_feeds(inputs)):
        try:
            outputs = session.run(feed)
        except Exception as error:
            print(f"The model refuses {[array.shape for array in feed.values()]}: {error}")
            continue
        if not feeds.has_nan(outputs):
            return _with_detections(session, feed, outputs)
    return None


def _peak(outputs: Feed) -> float:
    return min((float(np.abs(a).max()) for a in outputs.values() if a.dtype.kind == "f" and a.size), default=1.0)


def _with_detections(session: Session, feed: Feed, outputs: Feed) -> tuple[Feed, Feed]:
    """Return a trial whose outputs are not all but zero. A detector finds nothing in noise, but often finds bands."""
    if _peak(outputs) >= 0.01:
        return feed, outputs
    for coarseness in (2, 3, 4, 6):
        marked = dict(feed)
        for name, array in feed.items():
            if array.dtype.kind == "f" and array.ndim == 4:
                rows, columns = (np.arange(size) // coarseness for size in array.shape[2:])
                ink = (array[:, :1, rows][..., columns] > 0.2) & (rows % 12 > 5)[:, None]
                marked[name] = np.broadcast_to(np.where(ink, -2, 2), array.shape).astype(array.dtype)
        if _peak(found := session.run(marked)) >= 0.01:
            return marked, found
    return feed, outputs
