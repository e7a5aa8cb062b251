"""Our operators between two of PyTorch's, run as one plan."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from convjit import backend, dispatch, hosting
from convjit.arrays import device, driver
from convjit.arrays.libraries import DeviceArray
from convjit.backend import Runner
from convjit.problem import View, temporaries
from convjit.problem.host_passes import Repeat, with_views
from convjit.torch.freeze import arena
from convjit.torch.freeze.cells import Cells
from convjit.torch.freeze.constants import Constants
from convjit.torch.freeze.graph import WINDOW, Form, find_all
from convjit.torch.freeze.lowering import Lowering


class _Plan(NamedTuple):
    run: Runner
    buffers: list[tuple[int, torch.dtype]]  # the cells and type of each that outlives the stretch
    outputs: list[tuple[int, Tensor]]  # the buffer and layout of each
    cursors: list[None]


class Stretch:
    """The slots of its plan are the first input, the constants, the other inputs, the outputs' buffers and cursors.

    So the weights have the same slots for any shape of input, and are packed once for all.
    """

    def __init__(self, nodes: Sequence[Node], wanted: Mapping[Node, Form], constants: Constants) -> None:
        inside = set(nodes)
        self.nodes, self._wanted = nodes, wanted
        self.inputs = [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        weights = find_all([[node.kwargs["w"], node.kwargs["bias"]] for node in nodes if node.target is WINDOW])
        self._constants = [*dict.fromkeys(weights + find_all([node.kwargs for node in nodes]))]
        self._arrays = [device.as_input(constant, "a weight") for constant in self._constants]
        self._packs = constants.packs_for(weights)
        self._plans: dict[tuple, _Plan] = {}

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs = [tensor.resolve_neg() for tensor in inputs]  # here, since that changes the strides
        first, *others = (device.as_input(tensor, "an input") for tensor in inputs)
        # PyTorch's operators choose the layout of their results, so it is not known until they have run.
        if (plan := self._plans.get(layouts := tuple(tensor.stride() for tensor in inputs))) is None:
            plan = self._plans[layouts] = _on_device_of(first, self._plan, inputs, isinstance(first, DeviceArray))
        buffers = [torch.empty(cells, dtype=dtype, device=inputs[0].device) for cells, dtype in plan.buffers]
        operands = [first, *self._arrays, *others, *(device.as_input(buffer, "a result") for buffer in buffers)]
        _on_device_of(first, plan.run, operands + plan.cursors, self._packs)
        return [buffers[n].as_strided(like.shape, like.stride(), like.storage_offset()) for n, like in plan.outputs]

    def _plan(self, inputs: Sequence[Tensor], on_gpu: bool) -> _Plan:
        first, *others = zip(self.inputs, inputs, strict=True)
        operands = [first, *zip(self._constants, self._constants, strict=True), *others]
        given = {value: Cells.of(slot, tensor) for slot, (value, tensor) in enumerate(operands)}
        lowered = Lowering(self.nodes, given, self._wanted)
        outputs = [lowered.cells[node] for node in self.outputs]
        types = {cells.slot: cells.layout.dtype for cells in outputs}
        kept, spare, passes = [*types], lowered.nbytes.keys() - types, lowered.passes
        if not on_gpu:
            cpu = hosting.imported("convjit.backend.cpu")
            passes = cpu.microbatch.find_repeats(passes, range(len(given)), spare, len(given) + len(lowered.nbytes))
            passes = cpu.chain.find_chains(passes, spare)
        cursors = sorted({cursor.slot for each in passes if isinstance(each, Repeat) for cursor in each.aim.cursors})
        offsets, arena_slot = arena.lay_out(passes, spare), -1 - len(temporaries(lowered.passes))
        slots = {slot: final for final, slot in enumerate(kept + cursors, len(given))}

        def in_final_slot(view: View) -> View:
            if view.slot in offsets:
                return view._replace(slot=arena_slot, offset=offsets[view.slot] + view.offset)
            return view._replace(slot=slots.get(view.slot, view.slot))

        passes = [with_views(each, in_final_slot) for each in passes]
        passes = [part for each in passes for part in (each.unrolled() if isinstance(each, Repeat) else [each])]
        return _Plan(
            dispatch.link(passes, backend.resolve(dispatch.backend_name("auto", on_gpu))),
            [(lowered.nbytes[slot] // dtype.itemsize, dtype) for slot, dtype in types.items()],
            [(kept.index(cells.slot), cells.layout) for cells in outputs],
            [None] * len(cursors),
        )


def _on_device_of(array: Any, function: Any, *arguments: Any) -> Any:
    on_gpu = isinstance(array, DeviceArray)
    return driver.call_on(array.stream.device, function, *arguments) if on_gpu else function(*arguments)
