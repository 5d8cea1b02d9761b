from optimizer import GateError
from tests.support.models import overflowing, vectors


def test_a_cpu_that_computes_in_fp32_does_not_hide_an_overflow(project):
    project.use(overflowing(), vectors).fails(GateError, "NaN or infinity", "[fp16, build]")
    output = project.main("diagnose", project.path)[1]
    assert "The first tensor to overflow FP16 is large_out" in output
    assert project.run("[calibrate, fp16, build]")["status"] == "validated"
