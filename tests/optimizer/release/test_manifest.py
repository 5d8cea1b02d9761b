import json
import re
import shutil

import pytest

import optimizer
from optimizer import InputError
from tests.support.project import ROOT


@pytest.fixture
def release(project):
    signed = ROOT / "tests" / "data" / "released" / "5111837" / "signed"
    return shutil.copytree(signed, project.out, ignore=shutil.ignore_patterns("*.dsse.json"))


def rewrite(project, change):
    manifest = project.manifest()
    change(manifest)
    (project.out / "manifest.json").write_text(json.dumps(manifest))
    return manifest


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m["engines"][0].pop("settings"), "engines[0].settings is missing"),
        (lambda m: m["engines"][0].pop("files"), "engines[0].files is missing"),
        (lambda m: m["engines"][0].update(path=None), "engines[0].path is missing"),
        (lambda m: m["engines"][0]["gates"][1].update(value="high"), "engines[0].gates[1].value: "),
        (lambda m: m["engines"][0]["benchmark"].pop("end_to_end"), "engines[0].benchmark.end_to_end is missing"),
        (lambda m: m["steps"][1].pop("pass"), "steps[1].pass is missing"),
        (lambda m: m["steps"].pop(0), "steps[0].needs names a step"),
        (lambda m: m.update(environment=[]), "environment: "),
        (lambda m: m.clear(), "schema_version is missing"),
    ],
)
def test_every_reader_names_the_damaged_field(project, release, damage, message):
    rewrite(project, damage)
    for words in (["verify"], ["attest"], ["inspect"], ["diff", release]):
        code, _, errors = project.main(*words, release)
        assert (code, message in errors) == (2, True), errors
    # Loading reads only what an engine runs by.
    if message.startswith(("schema_version", "engines[0].settings", "engines[0].files", "engines[0].path")):
        with pytest.raises(InputError, match=re.escape(message)):
            optimizer.load(release)
    else:
        optimizer.load(release).close()


def test_a_damaged_setting_or_endless_nesting_is_bad_input(project, release):
    rewrite(project, lambda m: m["engines"][0]["settings"].update(threads="many"))
    with pytest.raises(InputError, match=r"settings are damaged \(threads cannot be 'many'"):
        optimizer.load(release)
    (release / "manifest.json").write_text("[" * 100_000)
    assert project.main("verify", release)[0] == 2


def test_a_later_schema_or_backend_asks_for_an_upgrade(project, release):
    rewrite(project, lambda m: m["engines"][0].update(backend="abacus"))
    with pytest.raises(InputError, match="`abacus`, is unknown"):
        optimizer.load(release)
    rewrite(project, lambda m: m.update(schema_version=2, engines="elsewhere"))
    code, _, errors = project.main("verify", release)
    assert (code, "Upgrade optimize" in errors) == (3, True)


def test_unknown_keys_and_undecodable_names_survive_and_absent_keys_stay_absent(project, release):
    def extend(manifest):
        (engine,) = manifest["engines"]
        for part in (manifest, manifest["steps"][0], engine, engine["gates"][0], engine["layers"][0]):
            part["later"] = {"list": [1, None]}
        engine["metrics"]["wer"] = 0.25
        engine["changed"][0]["name"] = engine["layers"][0]["name"] = "caf\udce9.png"

    extended = rewrite(project, extend)
    assert json.dumps(optimizer.verify(release), sort_keys=True) == json.dumps(extended, sort_keys=True)
