import pytest

from lowerdeck._compile import compile_with
from lowerdeck.pipelines import compile as pipeline
from lowerdeck.pipelines.iree.run import run_iree
from support.tosa_graphs import GraphBuilder


@pytest.mark.parametrize(("dtype", "is_verified"), [("f32", False), ("bf16", True)])
def test_only_a_module_of_kernels_skips_irees_verifier_and_its_bytes_are_the_same(
    monkeypatch, dtype, is_verified
):
    outcomes = []

    def both_ways(bytecode, flags, *rest):
        verified = [flag for flag in flags if flag != "--verify=false"]
        content = run_iree(bytecode, flags, *rest)
        outcomes.append((flags == verified, content == run_iree(bytecode, verified, *rest)))
        return content

    monkeypatch.setattr(pipeline, "run_iree", both_ways)
    g = GraphBuilder()
    g.output(g.op("ABS", g.input((4, 40), dtype)))
    compile_with(g.model(), "cpu:x86-64-v3", use_cache=False)
    assert outcomes == [(is_verified, True)]
