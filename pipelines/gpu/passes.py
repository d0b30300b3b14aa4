"""What a GPU target adds to the portable passes: some before them, and some after."""

from collections.abc import Callable

from iree.compiler import ir

from ..iree.flags import Target
from ..passes.choose_storage import choose_storage
from .fitting import declare_device, emulate_f16, refuse_missing_types
from .generic.generate import generate_shaders
from .kernels.lstm import replace_lstms
from .shader import Shelf

Passes = dict[str, Callable[[ir.Module], None]]


def around(lowering: Passes, target: Target, tuned: bool) -> Passes:
    """Untuned, each thread computes one element, an LSTM is a loop of dispatches, and tensor cores rest."""
    assert target.gpu
    shelf = Shelf(target.gpu)
    passes: Passes = {"replace-lstms": lambda module: replace_lstms(module, shelf)} if tuned else {}
    passes |= lowering
    if "float16" not in target.gpu.features:
        del passes["choose-storage"]
        passes["emulate-f16"] = emulate_f16
        passes["choose-storage"] = lambda module: choose_storage(module, has_f16=False)
    passes["refuse-missing-types"] = lambda module: refuse_missing_types(module, target)
    passes["generate-shaders"] = lambda module: generate_shaders(module, shelf, tuned)
    passes["declare-device"] = lambda module: declare_device(module, target, shelf.longest_loop)
    return passes
