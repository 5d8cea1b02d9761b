import re
import runpy

import jsonschema
import pytest
import yaml

from optimizer.recipe.schema import json_schema
from tests.support.project import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def validator():
    schema = json_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == text, "run: python docs/generate.py"
        assert "|  |\n" not in text, "an option has no description"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_recipe_lines_fit_the_schema(page, validator):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.+)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
    for block in map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)):
        validator.validate({"model": "m"} | ({"passes": block} if isinstance(block, list) else block))


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_the_ready_recipes_fit_the_schema(recipe, validator):
    written = yaml.safe_load(recipe.read_text(encoding="utf-8").replace('"${batch}"', "8"))
    assert not list(validator.iter_errors(written))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_in_the_repository_exist(page):
    folders = "optimizer|calibration|passes|tests|examples|benchmarks|docs|recipes"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", page.read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []
