from optimizer import InputError
from tests.support import graphs


def test_profiles_are_inferred_written_or_fixed(project):
    inferred = project.run("[shapes, build]")["engines"][0]
    assert inferred["profiles"] == [{"x": {"min": [1, 3, 16, 16], "opt": [8, 3, 16, 16], "max": [8, 3, 16, 16]}}]
    written = project.run(
        "[shapes: {profiles: [{min: 'x:1x3x16x16', opt: 'x:2x3x16x16', max: 'x:4x3x16x16'}, 'x:16x3x16x16']}, build]"
    )
    assert sum(name.startswith("corner") for name in project.gates(written)) == 4
    fixed = project.run("[shapes: {fix: 'x:3x3x16x16'}, build]")["engines"][0]
    assert (fixed["inputs"][0]["shape"], fixed["metrics"]["samples"]) == ([3, 3, 16, 16], 64)


def test_a_sample_outside_every_profile_is_refused_before_any_build(project):
    project.use(graphs.cnn(("batch", 3, "height", "width")), graphs.images)
    error = project.fails(
        InputError,
        r"\[8, 3, 16, 16\] is outside every profile .*\[8, 3, 32, 32\]",
        "[shapes: {profiles: 'x:8x3x32x32'}, build]",
    )
    assert "build" not in project.ran(error.manifest)
