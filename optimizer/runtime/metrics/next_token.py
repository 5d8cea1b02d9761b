"""Metrics of a model that generates, from the log-probabilities that the gates keep of each token."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from optimizer.runtime import Array, Feed, np
from optimizer.runtime.generation import GENERATED, TOKEN_LOGPROBS, TOP_LOGPROBS, TOP_TOKENS
from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance
from optimizer.runtime.metrics.measures import Measure, Ratio

# KL is over so many of the reference's likeliest tokens, and all the others as one.
_COMPARED = 32


@dataclass(frozen=True)
class Generated:
    text: str
    # The sample's row of each of those arrays. `predict` has only the new tokens, and a CTC model has none.
    arrays: Feed

    def __str__(self) -> str:
        return self.text


class _Exponential(Ratio):
    def value(self, rows: Array) -> float:
        return float(np.exp(super().value(rows)))

    def spread(self, rows: Array) -> Array:
        above, below = self._above[rows], self._below[rows]
        return np.asarray(self.value(rows) * (1 + (above - below * above.sum() / below.sum()) / below.mean()))


def _divergences(got: dict[str, Array], wanted: dict[str, Array], places: Array) -> Array:
    """Return the KL at each place. A token outside the engine's top ones is given the probability of the last."""
    tokens, logprobs = wanted[TOP_TOKENS][places, :_COMPARED], wanted[TOP_LOGPROBS][places, :_COMPARED].astype(float)
    known = got[TOP_LOGPROBS][places].astype(float)
    matches = tokens[:, :, None] == got[TOP_TOKENS][places, None]
    ours = np.where(matches, known[:, None], known[:, None, -1:]).max(axis=2)
    theirs_rest, our_rest = (np.maximum(1 - np.exp(side).sum(axis=1), 1e-6) for side in (logprobs, ours))
    divergence = (np.exp(logprobs) * (logprobs - ours)).sum(axis=1) + theirs_rest * np.log(theirs_rest / our_rest)
    return np.asarray(divergence.clip(0))


def compare_tokens(task: object, result: Generated, reference: Generated) -> dict[str, tuple[float, int]] | None:
    """Return each metric's sum, and how many tokens that is over."""
    if not result.arrays:
        return None
    got, wanted = result.arrays, reference.arrays
    given = np.flatnonzero(wanted[TOKEN_LOGPROBS] <= 0)
    differs = got[GENERATED] != wanted[GENERATED]
    # The steps at which both have read the same.
    steps = np.flatnonzero((differs.cumsum() - differs == 0) & (wanted[GENERATED] >= 0))
    places = np.concatenate([given, len(wanted[TOKEN_LOGPROBS]) + steps])
    return {
        "loss": (-got[TOKEN_LOGPROBS][given].sum(dtype=float), len(given)),
        "kl": (_divergences(got, wanted, places).sum(), len(places)),
        "same": ((got[TOP_TOKENS][places, 0] == wanted[TOP_TOKENS][places, 0]).sum(), len(places)),
        "continued": ((~differs[steps]).sum(), len(steps)),
    }


def _per_token(key: str, stats: SampleStats, kind: type[Ratio] = Ratio) -> Measure | None:
    sums, counts = np.array([each[key] for each in stats.values], float).T
    return kind(sums, counts) if counts.any() else None


def _agreement_limit(key: str, stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit on changed tokens, which grow as the root of the divergence, with room for chance."""
    changed, count = 0.8 * allowed.kl**0.5, sum(int(each[key][1]) for each in stats.values)
    return {"min": round(max(1 - changed - 2 * (changed / count) ** 0.5, 0), 4)}


def _metric(name: str, description: str, key: str, kind: type[Ratio] = Ratio, **more: Any) -> Metric:
    """Return the metric that is a mean over tokens of `compare_tokens`' `key`. By default it is an agreement."""
    more.setdefault("default", partial(_agreement_limit, key))
    needs = "texts of several tokens, or a `target` in an encoder's data"
    return Metric(name, description, compare_tokens, partial(_per_token, key, kind=kind), needs=needs, **more)


NEXT_TOKEN_METRICS = (
    _metric(
        "perplexity",
        "Of the data's text, or of its targets.",
        "loss",
        _Exponential,
        default=lambda stats, allowed: {"max_drop": allowed.perplexity},
        lower_is_better=True,
        drop="percent",
    ),
    _metric(
        "token_kl",
        "The mean KL divergence of the next token from the reference's.",
        "kl",
        default=lambda stats, allowed: {"max": allowed.kl},
        lower_is_better=True,
        drop=None,
        skip_tensor_gates=lambda stats: (TOKEN_LOGPROBS, TOP_TOKENS, TOP_LOGPROBS, GENERATED),
    ),
    _metric("token_agreement", "The share of next tokens that are the reference's.", "same"),
    _metric(
        "continuation_agreement",
        "The same while it generates, up to where each text parts from the reference's.",
        "continued",
    ),
)
