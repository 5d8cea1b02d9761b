"""Whether a sample's outputs depend on the others in its batch. A server joins strangers' requests, so none may."""

from collections.abc import Callable, Sequence

from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.feeds import is_mask
from optimizer.evaluation.verdicts import Gate
from optimizer.runtime import Array, Feed, InputError, Signature, np
from optimizer.runtime.batching import batch_size, run_batched
from optimizer.runtime.generation import POSITIONS
from optimizer.runtime.profiles import Profile

# Both batches have the same shapes, and so the same kernels. The limits allow only for another order of summing.
MODEL_LIMIT, _ENGINE_LIMIT = 1e-4, 1e-3
_LOUDER = 30
_ROWS, _OWN = 3, 1


def _extremes(name: str, rows: Array) -> tuple[Array, Array]:
    """Return two neighbours of the first row that are still valid inputs."""
    if not rows.size or is_mask(name, rows) or name == POSITIONS or rows.dtype.kind not in "fiu":
        return rows[:1], rows[:1]
    if rows.dtype.kind == "f":
        loudest = rows[[np.abs(rows).reshape(len(rows), -1).max(axis=1).argmax()]]
        return (_LOUDER * (loudest if loudest.any() else loudest + 1),) * 2
    if rows.dtype == np.uint8 and rows.ndim == 4:
        return (np.where(rows[-1:] > 127, np.uint8(255), np.uint8(0)),) * 2
    if "ids" in name.lower():
        return np.roll(rows[-1:], 1, axis=-1), np.flip(rows[:1], axis=-1)
    return rows.min(axis=0, keepdims=True), rows.max(axis=0, keepdims=True)


def neighbour_error(
    call: Callable[[Feed], Feed], feed: Feed, inputs: Signature, profiles: Sequence[Profile] = ()
) -> float | None:
    """Return how far the first sample's outputs move when extreme ones take the place of its copies in a batch.

    None if the model does not take such a batch, or gives no output for each sample.
    """
    batched = [name for name, array in feed.items() if array.shape[:1] == (batch_size(feed),)]
    calm = feed | {name: feed[name][[0] * _ROWS] for name in batched}
    extremes = {name: _extremes(name, feed[name]) for name in batched}
    crowded = feed | {name: np.concatenate([a, feed[name][:1], b]) for name, (a, b) in extremes.items()}

    def own_outputs(batch: Feed) -> Feed:
        outputs = run_batched(call, batch, inputs, profiles)
        return {name: array[_OWN].copy() for name, array in outputs.items() if array.shape[:1] == (_ROWS,)}

    try:
        wanted, got = own_outputs(calm), own_outputs(crowded)
    except (InputError, ValueError):
        # Outputs whose size depends on the data cannot be joined.
        return None
    if not (wanted := {name: own for name, own in wanted.items() if name in got and got[name].shape == own.shape}):
        return None
    # Some kernels do not give the same result twice.
    if 0 < (error := distance(wanted, got)) < np.inf:
        return max(error - 3 * distance(wanted, own_outputs(calm)), 0)
    return error


def neighbour_gate(error: float) -> Gate:
    failure = (
        f"a sample's outputs move by {error:.3g} when others share its batch, and the FP32 model's do not. "
        "No threshold passes that: give each sample a range of its own, or use static ranges."
    )
    return Gate("neighbour_error", error, "max", _ENGINE_LIMIT, failure)
