"""A call on a GPU, from numpy to numpy.

Memory that a GPU can copy from is slow to allocate, so each input and result has a piece of it for good.
"""

from collections.abc import Mapping
from typing import Any

import iree.runtime as iree

from ...core.graph import Signature
from ...core.graph.arrays import fit_inputs
from .transfers import Copier, Staging, argument_list, device_view


class GpuCall:
    def __init__(self, device: iree.HalDevice, signature: Signature) -> None:
        self._specs, self._copier = signature.inputs, Copier(device)
        self._inputs = [Staging(device, spec) for spec in signature.inputs]
        self._outputs = {spec.name: Staging(device, spec) for spec in signature.outputs}
        views = [device_view(device, spec) for spec in signature.inputs]
        self._uploads = [(staging.buffer, view.get_buffer()) for staging, view in zip(self._inputs, views)]
        self._arguments = argument_list(views)

    def run(
        self, context: iree.VmContext, main: iree.VmFunction, inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        for staging, array in zip(self._inputs, fit_inputs(self._specs, inputs).values()):
            staging.array[...] = array
        self._copier.copy(self._uploads)
        results = iree.VmVariantList(len(self._outputs))
        context.invoke(main, self._arguments, results)
        self._copier.copy(
            (results.get_as_object(at, iree.HalBufferView).get_buffer(), staging.buffer)
            for at, staging in enumerate(self._outputs.values())
        )
        return {name: staging.array.copy() for name, staging in self._outputs.items()}
