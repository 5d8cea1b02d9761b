"""Files as common tools save them, and how `part` and `limit` choose among their rows."""

import json
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

from optimizer import InputError
from optimizer.data.audio import Audio
from optimizer.data.images import Images
from optimizer.data.npz import Npz
from optimizer.data.parquet import Parquet
from optimizer.data.text import Text
from optimizer.runtime.preprocess import GROUPS
from optimizer.runtime.tensors import Tensor

FEATURES = [Tensor("x", "float32", ("batch", 2))]


def saved(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        text = json.dumps(rows, indent=2) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


@pytest.fixture(params=["json", "jsonl", "parquet"])
def listing(request, tmp_path):
    return lambda rows, **keys: Text(text=saved(tmp_path / f"rows.{request.param}", rows), **keys).listing()


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([True, False], [1, 0]),
        ([["glad"], ["sad"]], [1, 0]),
        ([[], ["sad", "glad"]], [[0, 0], [1, 1]]),
        ([[0, 1], [1, 1]], [[0, 1], [1, 1]]),
    ],
)
def test_records_have_flags_or_lists_as_labels(listing, given, wanted):
    rows = [{"text": text, "label": label} for text, label in zip(("good", ""), given, strict=True)]
    found = listing(rows, column="text", label="label", classes=["sad", "glad"])
    assert (found.items, found.labels.tolist()) == (["good", ""], wanted)


def test_blank_records_of_a_corpus_are_passed_over(listing):
    assert listing([{"text": text} for text in ("a", "", None, " \n", "b")], column="text").items == ["a", "b"]


def test_keys_that_differ_by_case_stay_apart(listing):
    assert listing([{"Text": "title", "text": "body"}], column="Text").items == ["title"]


def test_words_spans_and_answers_are_read_from_any_records(listing):
    entities = {"entities": [[3, 6, "LOC"]]}
    words = listing([{"tokens": ["in", "Ulm"], "tags": [0, 1]}], column="tokens", label="tags", classes=["O", "B-LOC"])
    assert words.annotations(0) == entities
    span = {"id": 9, "label": "LOC", "start_offset": 3, "end_offset": 6}
    rows = [{"text": "no", "entities": []}, {"text": "in Ulm", "entities": [span]}]
    assert listing(rows, column="text", label="entities").annotations(1) == entities
    rows = [{"question": "where", "context": "in Ulm", "answers": {"text": ["Ulm"], "answer_start": [3]}}]
    assert listing(rows, column=["question", "context"], label="answers").annotations(0) == {"answers": ["Ulm"]}


def test_decimals_are_numbers_and_a_named_index_is_no_feature(tmp_path):
    table = pa.table({"a": [Decimal("1.5")], "b": [2.0], "row": [7], "y": [Decimal("0.25")]})
    pq.write_table(table.replace_schema_metadata({"pandas": '{"index_columns": ["row"]}'}), tmp_path / "t.parquet")
    (batch,) = Parquet(parquet=tmp_path / "t.parquet", label="y").batches(FEATURES)
    assert (batch.feed["x"].tolist(), batch.labels.tolist()) == ([[1.5, 2]], [0.25])


def test_stray_quotes_join_no_rows(tmp_path):
    (path := tmp_path / "one.tsv").write_text('text\n"He left\nat noon\nfor good"\nand then')
    assert Text(text=path, column="text").listing().items == ['"He left', "at noon", 'for good"', "and then"]


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos" / "cats").mkdir(parents=True)
    for name in ("café.png", "two.png", "two.jpg"):
        Image.new("L", (2, 2)).save(folder / unicodedata.normalize("NFD", name))

    def find(name):
        (tmp_path / "labels.csv").write_text(f"file,label\n{name},0")
        return Images(images=folder.parent, labels=tmp_path / "labels.csv").listing().names[0]

    return find


@pytest.mark.parametrize(
    "name",
    [
        "cats/café.png",
        "cats/café",
        "café",
        "photos/cats/café.png",
        "C:\\me\\photos\\cats\\CAFÉ.PNG",
        "{}/photos/cats/café.png",
        "/content/pictures/cats/café.png",
    ],
)
def test_a_file_is_found_as_people_write_its_name(photos, tmp_path, name):
    assert photos(name.format(tmp_path)) == unicodedata.normalize("NFD", "cats/café.png")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("two", "may be cats/two.jpg or cats/two.png"),
        ("dogs/two.png", "is not a file"),
        ("dogs/../../x", "is not a file"),
    ],
)
def test_a_name_that_is_not_one_files_is_refused(photos, name, message):
    with pytest.raises(InputError, match=f"labels.csv:2: .* {message}"):
        photos(name)


def test_ljspeech_has_no_header_and_no_quoting(tmp_path):
    (tmp_path / "wavs").mkdir()
    for name in ("LJ1", "LJ2"):
        soundfile.write(tmp_path / "wavs" / f"{name}.wav", np.zeros(160), 16000)
    (tmp_path / "metadata.csv").write_text('LJ1|"In 1465, he|"In fourteen sixty-five, he\nLJ2|left."|left."\n')
    found = Audio(audio=tmp_path).listing()
    assert (found.names, found.annotations(0)) == (
        ["wavs/LJ1.wav", "wavs/LJ2.wav"],
        {"text": '"In fourteen sixty-five, he'},
    )


@pytest.mark.parametrize("name", ["boxes.json", "data.yaml"])
def test_nesting_that_is_too_deep_is_wrong_data(tmp_path, name):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    (path := tmp_path / name).write_text("[" * 5000)
    for data in (Images(images=tmp_path, annotations=path), Text(text=path, column="text")):
        with pytest.raises(InputError, match=name):
            data.listing()


@pytest.mark.parametrize("group", ["id", "passage", None])
def test_part_and_limit_keep_queries_whole(tmp_path, group):
    rows = [{"id": q, "query": f"q{q}", "passage": f"p{p}"} for q in range(60) for p in range(2 + q % 5)]
    path = saved(tmp_path / "pairs.jsonl", rows)

    def chosen(**keys):
        items = Text(text=path, column=["query", "passage"], group=group, **keys).some_items(len(rows))
        queries = {query for query, _ in items}
        assert len(items) == sum(row["query"] in queries for row in rows)
        return queries, len(items)

    (first, count), (second, rest) = chosen(part=[0, 0.25]), chosen(part=[0.25, 1])
    assert (first & second, count + rest) == (set(), len(rows))
    assert abs(count - len(rows) / 4) <= 3
    queries, count = chosen(part=[0.25, 1], limit=50)
    assert queries < second
    assert 44 < count <= 50
    assert len(chosen(limit=1)[0]) == 1


def test_groups_of_arrays_stay_whole_unless_the_limit_holds_none(tmp_path):
    np.savez(path := tmp_path / "v.npz", x=np.ones((40, 2)), camera=np.arange(40) % 4)

    def cameras(**keys):
        return [
            name for batch in Npz(npz=path, group="camera", **keys).batches(FEATURES) for name in batch.extras[GROUPS]
        ]

    assert [(len(found), len(set(found))) for found in (cameras(part=[0, 0.5]), cameras(limit=35))] == [
        (20, 2),
        (30, 3),
    ]
    assert len(cameras(limit=8)) == 8
    with pytest.raises(InputError, match="`part` asks for 2 samples, and gets 0"):
        cameras(part=[0, 0.05])


def test_a_table_by_columns_is_not_read_as_one_sentence(tmp_path):
    for content in ({"text": {"0": "good"}, "label": {"0": 1}}, {"text": ["a good film"], "label": [1]}):
        (path := tmp_path / "table.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match="it holds a whole column"):
            Text(text=path, column="text", label="label", classes=["O", "B-X"]).listing()
