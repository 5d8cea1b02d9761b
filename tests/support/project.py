"""A folder with a model, data and a recipe, to run as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import optimizer
from calibration.graphs.session import Session
from optimizer import cli
from tests.support import graphs

ROOT = Path(__file__).parents[2]


class Project:
    """A folder with a model, its data and a recipe."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.path, self.out, self.cache = folder / "recipe.yaml", folder / "out", folder / "cache"
        self.failed = folder / "out.failed"
        self.use(graphs.cnn(), graphs.images)

    def use(self, model, samples, count=64):
        """The validation labels are the model's own predictions."""
        onnx.save(model, self.folder / "model.onnx")
        self.samples = samples(count, 1)
        self.expected = Session(self.folder / "model.onnx").run(self.samples)
        labels = next(iter(self.expected.values())).reshape(count, -1).argmax(axis=1)
        np.savez(self.folder / "calibration.npz", **samples(count, 0))
        np.savez(self.folder / "validation.npz", **self.samples, label=labels)
        return self

    def file(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def write(self, passes=None, **top):
        data = {"calibration": {"npz": "calibration.npz"}, "validation": {"npz": "validation.npz", "label": "label"}}
        recipe = {"model": "model.onnx", "data": data} | {
            k: yaml.safe_load(v) if isinstance(v, str) else v for k, v in top.items()
        }
        recipe |= {"passes": yaml.safe_load(passes)} if passes else {}
        self.path.write_text(yaml.safe_dump({k: v for k, v in recipe.items() if v is not None}, sort_keys=False))
        return self

    def run(self, passes=None, options=None, **top):
        if passes or top or not self.path.exists():
            self.write(passes, **top)
        return optimizer.run(self.path, **{"out": self.out, "cache_dir": self.cache} | (options or {}))

    def fails(self, kind, pattern, passes=None, options=None, **top):
        with pytest.raises(kind, match=pattern) as raised:
            self.run(passes, options, **top)
        return raised.value

    def main(self, *words):
        """The command line in this process: exit code, standard output and standard error."""
        self._capsys.readouterr()
        code = cli.main(list(map(str, words)))
        return (code, *self._capsys.readouterr())

    def command(self, *more):
        words = [
            sys.executable,
            "-m",
            "optimizer",
            "run",
            self.path,
            "--out",
            self.out,
            "--cache-dir",
            self.cache,
            *more,
        ]
        return list(map(str, words))

    def spawn(self, *more, **options):
        return subprocess.run(self.command(*more), capture_output=True, text=True, timeout=300, check=False, **options)

    @staticmethod
    def register(folder, group="optimizer.passes", **entry_points):
        """Make the modules in `folder` an installed package, for processes that get `environment(folder)`."""
        (info := folder / "third_party-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: third-party\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))

    @staticmethod
    def environment(folder):
        return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}

    def plan(self):
        code, output, errors = self.main("plan", self.path, "--cache-dir", self.cache, "--json")
        assert code == 0, errors
        return {row["id"].partition("@")[0]: row for row in json.loads(output)["steps"]}

    def manifest(self):
        return json.loads((self.out / "manifest.json").read_text())

    @staticmethod
    def ran(manifest):
        return {step["id"].partition("@")[0] for step in manifest["steps"] if step["status"] == "ran"}

    @staticmethod
    def step(manifest, name):
        return next(step for step in manifest["steps"] if step["id"].partition("@")[0] == name)

    @staticmethod
    def gates(manifest, index=0):
        return {gate["name"]: gate for gate in manifest["engines"][index]["gates"]}
