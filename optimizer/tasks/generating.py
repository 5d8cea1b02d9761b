"""What the tasks that generate share: tokens to text, and scores of what `Decoder.observe` keeps."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

from optimizer.data.tokenizing import TEXTS
from optimizer.errors import InputError
from optimizer.metrics.limits import Perplexity
from optimizer.options import InputPath
from optimizer.system import tools
from optimizer.system.lazy import np
from optimizer.tasks import Ceiling, Clues, Floor, Limit, Ratio, Sample, Score, Tally, Task, Tolerance, View
from optimizer.tensors.arrays import Array
from optimizer.tensors.generation import CHANCES, GENERATED, LIKELIEST, LIKELIHOODS

_TOKENIZER = "tokenizer.json"
# KL is over so many of the reference's likeliest tokens, and all the others as one.
_COMPARED = 32


@dataclass(frozen=True)
class Generated:
    text: str
    # One row of each of `Decoder.observe`'s arrays. `predict` has only the tokens.
    seen: dict[str, Array]


def _column(tallies: Sequence[Tally], key: str) -> Array:
    """The sums, and what they are over."""
    found = np.array([tally.get(key, (0, 0)) for tally in tallies], float).T
    if not found[1].any():
        raise InputError("there are no tokens to score. Give texts of several tokens, or an encoder's data a `target`.")
    return found


def _mean(key: str, task: Task, tallies: Sequence[Tally], limit: Limit) -> Ratio:
    return Ratio(*_column(tallies, key))


class _Exponential(Ratio):
    def value(self, rows: Array) -> float:
        return float(np.exp(super().value(rows)))

    def spread(self, rows: Array) -> Array:
        above, below = self._above[rows], self._below[rows]
        return np.asarray(self.value(rows) * (1 + (above - below * above.sum() / below.sum()) / below.mean()))


SCORES = {
    "perplexity": Score(
        "Of the data's text, or of its targets.",
        lambda _, tallies, __: _Exponential(*_column(tallies, "loss")),
        Perplexity,
    ),
    "token_kl": Score("The mean KL divergence of the next token from the reference's.", partial(_mean, "kl"), Ceiling),
    "token_agreement": Score("The share of next tokens that are the reference's.", partial(_mean, "same")),
    "continuation_agreement": Score(
        "The same while it generates, up to where each text parts from the reference's.", partial(_mean, "continued")
    ),
}


def _divergences(got: dict[str, Array], wanted: dict[str, Array], places: Array) -> Array:
    """A token that is not among the engine's likeliest is given the chance of the last that is."""
    tokens, chances = wanted[LIKELIEST][places, :_COMPARED], wanted[CHANCES][places, :_COMPARED].astype(float)
    known = got[CHANCES][places].astype(float)
    matches = tokens[:, :, None] == got[LIKELIEST][places, None]
    ours = np.where(matches, known[:, None], known[:, None, -1:]).max(axis=2)
    theirs_rest, our_rest = (np.maximum(1 - np.exp(side).sum(axis=1), 1e-6) for side in (chances, ours))
    divergence = (np.exp(chances) * (chances - ours)).sum(axis=1) + theirs_rest * np.log(theirs_rest / our_rest)
    return np.asarray(divergence.clip(0))


def _compared(got: dict[str, Array], wanted: dict[str, Array]) -> Tally:
    given = np.flatnonzero(wanted[LIKELIHOODS] <= 0)
    differs = got[GENERATED] != wanted[GENERATED]
    # The steps at which both have read the same.
    steps = np.flatnonzero((differs.cumsum() - differs == 0) & (wanted[GENERATED] >= 0))
    places = np.concatenate([given, len(wanted[LIKELIHOODS]) + steps])
    return {
        "loss": (-got[LIKELIHOODS][given].sum(dtype=float), len(given)),
        "kl": (_divergences(got, wanted, places).sum(), len(places)),
        "same": ((got[LIKELIEST][places, 0] == wanted[LIKELIEST][places, 0]).sum(), len(places)),
        "continued": ((~differs[steps]).sum(), len(steps)),
    }


class Generating(Task):
    generates: ClassVar[bool] = True
    has_classes: ClassVar[bool] = False

    tokenizer: InputPath | None = None
    """The `tokenizer.json` that turns generated tokens into text. The default is the model's own."""

    def with_tokenizer(self, model: Clues) -> Self:
        if model.generation is None:
            raise InputError("it has no cache under the usual names. Take it from `hf://`, without `use_cache: false`.")
        if (found := self.tokenizer or model.files.file(_TOKENIZER) or model.tokenizer) is None:
            raise InputError(f"the model comes with no `{_TOKENIZER}`. Name one with `tokenizer`.")
        return self.model_copy(update={"tokenizer": found})

    def store(self, folder: Path) -> dict[str, Any]:
        if self.tokenizer and not (folder / _TOKENIZER).exists():
            shutil.copyfile(self.tokenizer, folder / _TOKENIZER)
        return {key: value for key, value in self.to_json().items() if key != "tokenizer"}

    def restored(self, folder: Path) -> Self:
        return self.model_copy(update={"tokenizer": next(folder.glob(_TOKENIZER), None)})

    @cached_property
    def _detokenizer(self) -> Any:
        tools.require(["tokenizers"], "generated text")
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self.tokenizer))

    def decode(self, sample: Sample) -> Generated:
        seen = {name: sample.output(name) for name in sample.outputs}
        return Generated(self._detokenizer.decode([token for token in seen[GENERATED].tolist() if token >= 0]), seen)

    def predicted(self, result: Generated) -> str:
        return result.text

    def tally(self, result: Generated, reference: Generated, sample: Sample) -> Tally:
        return _compared(result.seen, reference.seen) if result.seen else {}

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        """The share of tokens that a divergence changes grows as its root. A few that change say little."""
        counts = {
            key: sum(int(tally[key][1]) for tally in tallies if key in tally) for key in ("loss", "same", "continued")
        }
        limits: dict[str, Limit] = {"perplexity": Perplexity(max_drop=allowed.perplexity)} if counts["loss"] else {}
        changed = 0.8 * allowed.kl**0.5
        for name, count in (("token_agreement", counts["same"]), ("continuation_agreement", counts["continued"])):
            if count:
                limits["token_kl"] = Ceiling(max=allowed.kl)
                limits[name] = Floor(min=round(max(1 - changed - 2 * (changed / count) ** 0.5, 0), 4))
        return limits

    def judged_alone(self, tallies: Sequence[Tally]) -> Collection[str]:
        return (LIKELIHOODS, LIKELIEST, CHANCES, GENERATED)

    def change(self, tally: Tally) -> float:
        return float(tally["kl"][0] / max(tally["kl"][1], 1))

    def show(self, result: Generated, sample: Sample) -> View:
        return View(prompt=str(sample.extra(TEXTS)[0])[:200] if TEXTS in sample.extras else "", text=result.text)
