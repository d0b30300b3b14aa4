import pytest

from lowerdeck.core.graph import InvalidInput, Unsupported
from lowerdeck.core.targets import BuildInfo, KernelProfile, Target, TimedKernel, names_of, parse_targets


def test_names_parse_once_each_and_print_as_given():
    targets = parse_targets(["cpu,vulkan:adreno-no-int8", "cuda:hopper", "cpu"])
    assert targets == (Target("cpu"), Target("vulkan", "adreno-no-int8"), Target("cuda", "hopper"))
    assert names_of(targets) == "cpu,vulkan:adreno-no-int8,cuda:hopper"


@pytest.mark.parametrize("name", ["", "tpu", "cpu:", "cpu:z80", "vulkan:", "vulkan:ada-no-x", "cuda:sm_50"])
def test_an_unknown_target_is_refused_by_name(name):
    with pytest.raises(Unsupported if ":" in name else InvalidInput, match=f"unknown target '{name}'"):
        Target.parse(name)


def test_build_info_comes_back_as_it_was_stored():
    profile = KernelProfile((TimedKernel("a", "matmul", 8),), ("b",))
    build = BuildInfo(parse_targets("cpu:x86-64"), True, 8, False, {"cpu:x86-64": 2}, 7, profile)
    assert BuildInfo.from_json(build.to_json()) == build


def test_an_artifact_that_does_not_say_may_have_variables():
    stored = '{"targets": ["cpu:x86-64"], "kernels": true, "multiply_adds": 0, "dispatches": 1}'
    assert BuildInfo.from_json(stored).has_variables
