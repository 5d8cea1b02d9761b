"""What a column of labels or tags holds is decided once, and where it may be read in two ways, the run asks."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from optimizer import InputError
from optimizer.cli.data_discovery import discover
from optimizer.data import tables
from optimizer.data.annotations import read_yolo
from optimizer.data.conll import is_conll, read_conll
from optimizer.data.images import Images
from optimizer.data.labels import parse_labels
from optimizer.data.text import Text


def labels(tmp_path, cells, classes=(), reading=None):
    (path := tmp_path / "labels.csv").write_text("\n".join(["file,label", *(f"a,{cell}" for cell in cells)]))
    return parse_labels(tables.read(path, ["label"]), "label", classes, reading).tolist()


@pytest.mark.parametrize(
    ("cells", "classes", "reading", "wanted"),
    [
        ("AaBb", "ABab", None, [0, 2, 1, 3]),
        (["CAT", "dog ", "-1"], ["dog", "Cat"], None, [1, 0, -1]),
        (["TRUE", "false"], (), None, [1, 0]),
        (["true", "false"], ["true", "false"], None, [0, 1]),
        ("135", "12345", None, [0, 2, 4]),
        (["1.0", "05", "3"], "12345", None, [0, 4, 2]),
        ("012", ["none", "2", "other"], None, [0, 1, 2]),
        ("12", "123", "names", [0, 1]),
        ("12", "123", "numbers", [1, 2]),
    ],
)
def test_a_column_is_read_in_one_way(tmp_path, cells, classes, reading, wanted):
    assert labels(tmp_path, cells, list(classes), reading) == wanted


@pytest.mark.parametrize(
    ("cells", "classes", "message"),
    [
        ("12", "123", "labels.csv:2: .* `labels_are: names`"),
        (["cat", "0"], ["dog", "cat"], "labels.csv:3: the label `0` is a number, in a column of names"),
        (["ab"], ["Ab", "aB"], "labels.csv:2: the label `ab` is not"),
        (["crane"], ["crane", "crane"], "labels.csv:2: the label `crane` is not"),
    ],
)
def test_two_readings_are_refused(tmp_path, cells, classes, message):
    with pytest.raises(InputError, match=message):
        labels(tmp_path, cells, list(classes))


def test_folders_that_differ_by_case_are_two_classes(tmp_path):
    for name in ("A", "a"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name / "0.png")
    assert Images(images=tmp_path, classes=["a", "A"]).listing().labels.tolist() == [1, 0]


def described(path, columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path)
    return path


def test_parquet_says_what_its_numbers_stand_for(tmp_path):
    names = {"label": {"names": ["entailment", "neutral", "contradiction"], "_type": "ClassLabel"}}
    path = described(tmp_path / "nli.parquet", {"text": list("abcd"), "label": [0, 1, 2, -1]}, names)

    def read(*classes):
        return Text(text=path, column="text", label="label", classes=classes).listing().labels.tolist()

    assert read("CONTRADICTION", "NEUTRAL", "ENTAILMENT") == [2, 1, 0, -1]
    assert read("neutrality", "entailments", "contradictions") == [1, 0, 2, -1]
    assert read("LABEL_0", "LABEL_1", "LABEL_2") == [0, 1, 2, -1]
    with pytest.raises(InputError, match="has no `neutral`"):
        read("contradiction", "other", "entailment")
    tags = {"tags": {"feature": {"names": ["O", "B-LOC"]}, "_type": "List"}}
    path = described(tmp_path / "ner.parquet", {"tokens": [["in", "Ulm"]], "tags": [[0, 1]]}, tags)
    assert Text(text=path, column="tokens", label="tags").listing().annotations(0) == {"entities": [[3, 6, "LOC"]]}


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("1\tBonn\tB-ORG\tB-LOC\n2\tVerein\tI-ORG\tO\n3\tsiegt\tO\tO\n", "ORG"),
        ("Bonn B-LOC B-ORG\nVerein O I-ORG\nsiegt O O\n", "ORG"),
        ("Bonn NNP B-NP B-ORG\nVerein NNP I-NP I-ORG\nsiegt VB B-VP O\n", "ORG"),
        ("word\ttag\r\nBonn\tB-ORG\r\nVerein\tI-ORG\r\nsiegt\tO\r\n\r\nja\tO", "ORG"),
        ("# global.columns = ID FORM NE\n\n1\tBonn\tB-ORG\n2\tVerein\tI-ORG\n3\tsiegt\tO\n", "ORG"),
        ("Bonn ORG\nVerein ORG\nsiegt O\n\nja O\n", "ORG"),
        ("Bonn B\nVerein I\nsiegt O\n\nja O\n", "entity"),
    ],
    ids=["nested", "nested first", "chunks", "header", "columns in a comment", "no prefix", "no type"],
)
def test_conll_gives_the_outer_entities(tmp_path, content, kind):
    (path := tmp_path / "tags.tsv").write_text(content)
    first = Text(text=path).listing()
    assert (first.items[0], first.annotations(0)) == ("Bonn Verein siegt", {"entities": [[0, 11, kind]]})


def test_two_columns_of_entities_need_one_named(tmp_path):
    (path := tmp_path / "tags.conll").write_text("Bonn B-LOC B-CITY\nsiegt O O\n")
    with pytest.raises(InputError, match="columns 2 and 3 all hold tags"):
        read_conll(path)
    assert Text(text=path, label=3).listing().annotations(0) == {"entities": [[0, 4, "CITY"]]}


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("text\tlabel\nfirst\tO\nsecond\tO\nthird\tA", ()),
        ("review\tgrade\nfirst\tO\nsecond\tO\nthird\tA", ["review"]),
        ("text\tlabel\ngood film\tO\n\nbad film\tX\nok then\tO", ["text"]),
        ("the E-mail came\nmy U-turn was bad", ()),
    ],
)
def test_what_merely_looks_like_tags_is_no_conll(tmp_path, content, column):
    (path := tmp_path / "texts.txt").write_text(content)
    assert not is_conll(path, column)


@pytest.mark.parametrize(
    ("points", "stated"), [("0.45 0.45 2 0.55 0.55 1", None), ("0.45 0.45 0.55 0.55", True)], ids=["flags", "described"]
)
def test_keypoints_are_no_polygon(tmp_path, points, stated):
    (path := tmp_path / "a.txt").write_text(f"0 0.5 0.5 0.2 0.2 {points}")
    assert read_yolo([path], 0, stated)[0].rows == [[0.4, 0.4, 0.2, 0.2, 0, 0]]


def test_lines_that_may_be_keypoints_or_polygons_need_a_description(tmp_path):
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.55")
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=r"a\.txt:1: the labels may be polygons, or boxes with keypoints"):
        Images(images=tmp_path, annotations=tmp_path).listing()
    for key, corner in (("kpt_shape: [2, 2]", 0.4), ("task: segment", 0.2)):
        (config := tmp_path / "data.yaml").write_text(f"names: [a]\n{key}")
        assert (
            Images(images=tmp_path, annotations=tmp_path, classes=config).listing().annotations(0)["rows"][0][0]
            == corner
        )


@pytest.mark.parametrize(
    ("header", "given", "wanted"),
    [
        ("filename,width,category", None, "category"),
        ("id,height,breed", None, "breed"),
        ("file,breed,colour", "colour", "colour"),
        ("file,class,label", None, "label"),
        ("file,ImageWidth,license", None, None),
        ("file,breed,colour", None, "may be in `breed` or in `colour`"),
        ("file,class,category", None, "may be in `class` or in `category`"),
    ],
)
def test_init_takes_the_column_of_labels_or_asks(tmp_path, header, given, wanted):
    for number in range(4):
        Image.new("L", (4, 4)).save(tmp_path / f"{number}.png")
    (tmp_path / "labels.csv").write_text("\n".join([header, *(f"{n}.png,4,{n % 2}" for n in range(4))]))
    if wanted and " " in wanted:
        with pytest.raises(InputError, match=wanted):
            discover(tmp_path, given)
    else:
        spec = discover(tmp_path, given).sets["validation"]
        assert (spec.get("label"), spec.get("column")) == (wanted, wanted and header.split(",")[0])
