"""Whether an engine hears a long recording as the FP32 model does.

`predict` writes those in windows and with timestamps, which no short clip of the data shows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from optimizer.core.tensors.description import Interface
from optimizer.data import DataSet
from optimizer.data.audio import Audio
from optimizer.evaluation.verdicts import Gate
from optimizer.runtime import InputError, np
from optimizer.runtime.engines import Runner
from optimizer.runtime.items import Item
from optimizer.runtime.metrics.error_rates import count_edits
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess.audio import AudioPreprocessor
from optimizer.runtime.processor import Processor
from optimizer.runtime.profiles import Profile
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.tasks.speech_recognition import SpeechRecognition

NAME = "long_recording_error"
# Its length in windows, and the most clips that are joined to it.
_WINDOWS, _CLIPS = 1.5, 64
# It has few words, and one that is heard otherwise moves those after it. So the limit is this, and so many times the
# error on the data's own clips.
_SLACK, _FACTOR = 0.1, 3
# A shorter transcript says too little.
_LEAST_CHARACTERS = 100


def transcribe(
    processor: Processor, runner: Runner, model: Interface, profiles: Sequence[Profile], data: DataSet | None
) -> str | None:
    """Return the transcript of the data's first clips as one recording. None if this is no such job."""
    task, audio = processor.task, processor.preprocessor
    if not (isinstance(task, SpeechRecognition) and isinstance(audio, AudioPreprocessor) and isinstance(data, Audio)):
        return None
    length, blocks = round(_WINDOWS * audio.window_length(model.signature)), []
    for block in chain.from_iterable(Recording(clip, audio.sampling_rate).blocks() for clip in data.some_items(_CLIPS)):
        blocks.append(block)
        if sum(map(len, blocks)) >= length:
            break
    plain = replace(processor, task=replace(task, timestamps=False))
    predictor = Predictor.of_model(plain, runner, model.signature, profiles=profiles, generation=model.generation)
    (found,) = predictor.predict([Item(np.resize(np.concatenate(blocks), length), "the joined clips")])
    return None if isinstance(found, InputError) else str(found)


def error(got: str | None, wanted: str | None) -> float | None:
    """Return the character error rate of the engine's transcript against the reference's."""
    if wanted is None or len(wanted) < _LEAST_CHARACTERS:
        return None
    wrong, total = count_edits(got or "", wanted, "characters")
    return wrong / max(total, 1)


def gates(found: float | None, figures: Mapping[str, Any]) -> list[Gate]:
    """There is none where the recipe's own `metrics` leave out `transcript_error`, which the limit follows."""
    if found is None or (usual := figures.get("transcript_error")) is None:
        return []
    limit = _SLACK + _FACTOR * usual
    failure = (
        f"on a long recording, {found:.1%} of the characters differ from the FP32 model's, and the limit is "
        f"{limit:.1%}. Calibrate on longer clips, or keep more layers in float."
    )
    return [Gate(NAME, found, "max", limit, failure)]
