import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.heads import PLAIN, X, linear, use


def one_file(folder, labels):
    np.save(folder / "x.npy", X)
    np.save(folder / "y.npy", labels)
    return {"npy": "x.npy", "labels": "y.npy"}


def file_a_sample(folder, labels):
    for number, (row, label) in enumerate(zip(X, labels, strict=True)):
        (folder / f"rows/{label}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"rows/{label}/{number}.npy", row)
    return {"npy": "rows"}


def column_a_feature(folder, labels):
    parquet.write_table(
        pa.table({f"f{n}": column for n, column in enumerate(X.T)} | {"y": labels}), folder / "t.parquet"
    )
    return {"parquet": "t.parquet", "label": "y"}


def column_of_lists(folder, labels):
    parquet.write_table(pa.table({"x": X.tolist(), "y": labels}), folder / "t.parquet")
    return {"parquet": "t.parquet", "label": "y"}


@pytest.mark.parametrize("write", [one_file, file_a_sample, column_a_feature, column_of_lists])
def test_samples_keep_their_labels(project, write):
    labels = use(project, linear(3)).argmax(axis=1)
    manifest = project.run(PLAIN, data={"validation": write(project.folder, labels)})
    assert (project.gates(manifest)["top1"]["value"], manifest["engines"][0]["metrics"]["samples"]) == (1, len(X))
