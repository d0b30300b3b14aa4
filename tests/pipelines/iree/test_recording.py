"""Calls recorded into one command buffer, on Vulkan. tests/gpu/emulated/test_calls.py counts them on CUDA."""

import numpy as np

import lowerdeck
from support import gpu_calls
from support.devices import need_vulkan
from support.tools import assert_same, run_with_stock_tool


def test_a_straight_line_graph_is_recorded_and_keeps_its_main(tmp_path):
    need_vulkan()
    model, inputs = gpu_calls.stepper(), {"x": np.int32([[1, 2, 3]])}
    artifact = lowerdeck.compile(model, "vulkan")
    assert gpu_calls.is_recorded(artifact, "vulkan")
    session = lowerdeck.Session(artifact)
    assert_same(session.run(inputs), model.evaluate(inputs))
    assert_same(run_with_stock_tool(artifact, inputs, tmp_path, device="vulkan"), model.evaluate(inputs))
    gpu_calls.assert_buffers_are_reused_only_when_free(session)


def test_variables_among_several_targets(tmp_path):
    need_vulkan()
    artifact = lowerdeck.compile(gpu_calls.shifting(tmp_path), ["cpu", "vulkan"])
    assert gpu_calls.is_recorded(artifact, "vulkan")
    for device in ("vulkan", "cpu"):
        gpu_calls.assert_variables_shift(lowerdeck.Session(artifact, device=device))
