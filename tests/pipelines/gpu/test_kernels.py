"""What becomes a GPU kernel, and the kernels' results on Vulkan. tests/gpu/emulated runs them as PTX."""

import numpy as np
import pytest
from iree.compiler import ir

import lowerdeck
from lowerdeck.core.targets import Target
from lowerdeck.pipelines.analysis.work import module_multiply_adds, multiply_adds
from lowerdeck.pipelines.gpu.plan import plan
from support import gpu_kernel_graphs as graphs
from support.compiling import compile_with, content_of, lowered_text, prepared, resolve_target
from support.devices import need_vulkan
from support.environment import sample
from support.random_graphs import RandomGraph


def stages_of(module, target="cuda:sm_80"):
    with module.context:
        return plan(ir.SymbolTable(module.operation)["main"].regions[0].blocks[0], Target.parse(target).gpu)


def kernels(graph, target="cuda:sm_80"):
    return [stage.kernel for stage in stages_of(prepared(graph.model(), target), target)]


def test_each_family_is_made_of_its_kernels():
    assert kernels(graphs.integer_products()) == ["gemm"] * 5 + ["depthwise"] * 2
    assert kernels(graphs.float_products()) == ["gemm", "gemm", "depthwise", "gemm", "gemm", "gemm"]
    assert kernels(graphs.rows()) == ["rows"] * 5
    assert kernels(graphs.attentions(), "vulkan:generic") == ["attention"] * 3


def test_attention_whose_weights_are_wanted_is_three_kernels():
    graph = RandomGraph(0)
    graph.output(graphs.attention(graph, 2, 8, 8, 4, 4))
    assert kernels(graph) == ["gemm", "rows", "gemm"]


def test_a_device_without_bytes_gets_no_kernel_that_stores_them():
    assert kernels(graphs.integer_products(), "vulkan:generic-no-int8") == []


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("cuda:sm_80", "mma.m16n8k32"),
        ("cuda:sm_70", "idp4a"),
        ("vulkan:ampere", "spirv.SDot"),
        ("vulkan:generic", None),
    ],
)
def test_bytes_are_multiplied_with_the_best_that_the_target_has(target, instruction):
    graph = RandomGraph(0)
    graph.output(
        graph.op("MATMUL", graph.tensor([1, 3, 5], "i8"), graph.tensor([1, 5, 7], "i8"), *[np.int8([0])] * 2)
    )
    text = lowered_text(graph.model(), target)
    assert [name for name in ("mma.m16n8k32", "idp4a", "spirv.SDot") if name in text] == [instruction] * bool(
        instruction
    )


def test_all_of_a_resnets_products_are_in_the_gemm_kernel():
    module = prepared(lowerdeck.load(sample("pytorch/resnet18_int8/model.tosa")), "cuda:sm_80")
    assert sum(
        multiply_adds(s.work.op) for s in stages_of(module) if s.kernel == "gemm"
    ) == module_multiply_adds(module)


def test_narrow_weights_stay_narrow():
    graph = RandomGraph(0)
    stored = graph.values([1, 512, 512], "i8")
    weights = graph.op(
        "MUL", graph.op("CAST", stored, dtype="f32"), graph.values([1, 1, 512], "f32"), graphs.NO_SHIFT
    )
    graph.output(graph.op("MATMUL", graph.tensor([1, 1, 512], "f32"), weights, graphs.ZERO, graphs.ZERO))
    assert len(content_of(lowerdeck.compile(graph.model(), "cuda:sm_80"))) < 1.2 * stored.nbytes


def test_a_tile_that_a_stage_cannot_have_is_refused():
    model = graphs.rows().model()
    module = prepared(model, "cuda:sm_80")
    key = stages_of(module)[0].key
    with pytest.raises(lowerdeck.Error, match="the tile '3x3/1x1/1'"):
        compile_with(model, "cuda:sm_80", tuning=((key, "3x3/1x1/1"),))


@pytest.mark.slow
@pytest.mark.parametrize("family", graphs.FAMILIES)
@pytest.mark.parametrize(("lacking", "seed"), [("", 0), ("-no-dot-no-subgroups-no-float16-no-int64", 1)])
def test_results(monkeypatch, family, lacking, seed):
    need_vulkan()
    graphs.assert_right_on_any_tiles(monkeypatch, family(), resolve_target("vulkan") + lacking, seed)
