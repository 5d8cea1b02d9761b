"""Seeded inputs that a model accepts, with its outputs for them, to show that a changed model computes the same."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from calibration.session import Session
from optimizer import feeds
from optimizer.arrays import Feed
from optimizer.signature import Signature


def find(model: Path, inputs: Signature, shapes: Mapping[str, Sequence[int]] | None = None) -> tuple[Feed, Feed] | None:
    """None if ONNX Runtime cannot load the model, as with plugins, or if it takes none of the inputs tried."""
    known = [feeds.seeded(inputs, shapes, np.random.default_rng(0))] if shapes else []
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
        if not any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values()):
            return feed, outputs
    return None
