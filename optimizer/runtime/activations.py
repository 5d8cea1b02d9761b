"""From logits to probabilities, without overflow."""

from optimizer.runtime import Array, np


def log_softmax(logits: Array, axis: int = -1) -> Array:
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True)))


def softmax(logits: Array, axis: int = -1) -> Array:
    return np.asarray(np.exp(log_softmax(logits, axis)))


def sigmoid(logits: Array | float) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
