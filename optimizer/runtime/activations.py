"""From logits to probabilities, without overflow."""

from __future__ import annotations

from optimizer.runtime.lazy import np
from optimizer.runtime.tensors import Array


def log_softmax(logits: Array, axis: int = -1) -> Array:
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True)))


def softmax(logits: Array, axis: int = -1) -> Array:
    return np.asarray(np.exp(log_softmax(logits, axis)))


def sigmoid(logits: Array | float) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
