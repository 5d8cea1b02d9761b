import onnx
import onnxsim

from tests.support import graphs


def test_simplify_makes_no_operator_that_one_runtime_alone_has(project, monkeypatch):
    project.use(graphs.transformer(masked=False), graphs.tokens)
    for harmful, warned in ((None, False), (("fuse_matmul_add_bias_into_gemm_batched", "fuse_qkv"), True)):
        if harmful:
            monkeypatch.setattr("passes.simplify._HARMFUL", harmful)
        options = {"cache_dir": project.folder / f"cache-{warned}"}
        manifest = project.run("[simplify, build]", options)
        assert {node.domain for node in onnx.load(project.out / manifest["engines"][0]["path"]).graph.node} == {""}
        assert ("onnxsim made Attention" in str(manifest)) == warned


def test_a_large_model_is_simplified_without_the_weights_that_would_not_change(project, monkeypatch):
    net = graphs.Net()
    hidden = net.linear(net.op("Identity", net.input("x", ("batch", 3, 16, 16))), 16, 64)
    model = net.model(y=net.op("MatMul", hidden, net.op("Transpose", net.normal(32, 64))))
    seen, real = [], onnxsim.simplify
    monkeypatch.setattr("passes.simplify._WHOLE_BYTES", 0)
    monkeypatch.setattr(onnxsim, "simplify", lambda m, **k: seen.extend(m.graph.initializer) or real(m, **k))
    manifest = project.use(model, graphs.images).run("[simplify, build]")
    assert sorted(list(weight.dims) for weight in seen) == [[32, 64], [64]]
    assert project.step(manifest, "simplify")["notes"]["nodes"] == 3
