"""A CTC model that hears a letter in each tenth of a second, by how loud that is, and its clips."""

import numpy as np
import soundfile

from tests.support.graphs import Net

TOKENS = ["<pad>", "|", "A", "B", "C"]
TEXTS = ["AB CA", "BAA C", "C AB BA", "CAB"] * 3
RECIPE = {
    "data": {"validation": {"audio": "clips", "sampling_rate": 16000}},
    "task": {"name": "speech-recognition", "vocabulary": TOKENS},
}


def listener(levels=(0, 1, 2, 3, 4), late=False, frames=None):
    net = Net()
    heard = net.op("Reshape", net.input("input_values", ["batch", "samples"]), [0, -1, 1600])
    if late:
        heard = net.op("Pad", heard, [0, 1, 0, 0, -1, 0])
    if frames:
        counts = net.op("CumSum", net.op("Add", net.op("Mul", heard, 0.0), 1.0), 1)
        heard = net.op("Mul", heard, net.op("Clip", net.op("Sub", float(frames), counts), 0.0, 1.0))
    distances = net.op("Sub", net.op("ReduceMean", heard, [2]), np.array(levels) / 10)
    return net.model(logits=net.op("Mul", net.op("Abs", distances), -100.0))


def write_clip(path, text, rate=16000, channels=1):
    levels = [level for letter in text.replace(" ", "|") for level in (TOKENS.index(letter) / 10,) * 2 + (0,)]
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.tile(np.repeat(levels, rate // 10)[:, None], channels), rate)
    return path


def write_clips(project):
    rows = ["file_name,transcription"]
    for number, text in enumerate(TEXTS):
        rate, suffix = (8000, 16000, 44100)[number % 3], (".wav", ".flac")[number % 2]
        write_clip(project.folder / "clips" / f"{number}{suffix}", text, rate, channels=1 + number % 2)
        rows.append(f'{number}{suffix},"{text.capitalize()}."')
    project.file("clips/metadata.csv", "\r\n".join(rows).encode("utf-8-sig"))
