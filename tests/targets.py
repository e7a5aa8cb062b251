"""What the suite runs on: each back end with the dispatcher's own choice, and with each of its kernels forced."""

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from convjit import backend, dispatch
from convjit.arrays import driver, pool
from convjit.backend import cpu, sequence
from tests.gpu import hardware, transfer
from tests.gpu.emulator import emulated_gpu, simulator

# Collection makes thousands of dry runs, which on a GPU would each allocate and copy.
_NO_TRANSFERS = {
    "Memory": lambda _nbytes: SimpleNamespace(pointer=0),
    "copy_to_device": lambda *_: None,
    "copy_to_host": lambda *_: None,
}


@dataclass(frozen=True)
class Target:
    backend: str
    kernel: str | None = None  # taken wherever it does not decline
    label: str = ""  # tells apart targets on one back end
    tiny: bool = False  # so slow that it gets few problems, and only tiny ones
    environment: Callable[[], AbstractContextManager] = nullcontext  # in force while the back end is loaded or run
    kind: object = None  # of the GPU arrays that it is given, from tests/gpu/transfer.py

    def __str__(self):
        return "-".join(filter(None, (self.backend, self.label, self.kernel)))

    def with_each_kernel(self):
        """This target, and one for each kernel that its dispatcher could choose instead."""
        with self.environment():
            names = list(dict.fromkeys(kernel.name for kernel in backend.load(self.backend).KERNELS))
        return [self, *(replace(self, kernel=name) for name in names if len(names) > 1)]

    def run(self, function, *arguments, **options):
        """Call a public function here, with NumPy arrays in and out. A forced kernel must take part."""
        with self.active() as chosen:
            result = self.call(function, *arguments, **options, backend=self.backend)
        assert self._reached(chosen), f"{self} did not run; the kernels were {chosen}"
        return result

    def accepts(self, function, *arguments, **options):
        """Whether `run` would reach the forced kernel. Nothing is compiled or computed."""
        if self.kernel is None:
            return True
        return self._reached(self.planned(function, *arguments, **options))

    def planned(self, function, *arguments, **options):
        """The names of the kernels that `run` would use."""
        with (
            self.active(dry=True) as chosen,
            patch.multiple(driver, **_NO_TRANSFERS),
            patch.object(pool, "SHARED", pool.Pool()),
            patch("convjit.backend.cpu.link", sequence.link),
        ):
            function(*arguments, **options, backend=self.backend)
        return chosen

    def call(self, function, *arguments, **options):
        """Call `function` on the device's copies of the NumPy arrays, and bring its result and `out` back."""
        if self.kind is None:
            return function(*arguments, **options)
        values, out = [*arguments, *options.values()], options.get("out")
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        x = arguments[0] if arguments else options.get("x", options.get("dy"))
        needed = [np.empty(0)] if not isinstance(x, np.ndarray) else [x] if out is None else [x, out]
        with transfer.on_device(self.kind, arrays, needed) as moved:
            result = function(
                *(moved.get(id(value), value) for value in arguments),
                **{name: moved.get(id(value), value) for name, value in options.items()},
            )
            assert type(result) is type(moved.get(id(x), result))
            return out if result is moved.get(id(out)) else transfer.to_host(result)

    @contextmanager
    def active(self, dry=False):
        """Force the kernel, and yield a list that grows by the name of each kernel that is planned."""
        chosen, cheapest = [], dispatch.choose

        def choose(kernels, problem):
            forced = [kernel for kernel in kernels if kernel.name == self.kernel and not kernel.declines(problem)]
            if dry and self.kernel and not forced:  # pricing the others would take most of the suite's collection
                return backend.Kernel("", None, None, lambda _: lambda *_: None)
            kernel = cheapest(forced or kernels, problem)
            chosen.append(kernel.name)
            return kernel._replace(plan=lambda _: lambda *_: None) if dry else kernel

        dispatch.forget_plans()
        try:
            with self.environment(), patch.object(dispatch, "choose", choose):
                yield chosen
        finally:
            dispatch.forget_plans()

    def _reached(self, chosen):
        return self.kernel is None or self.kernel in chosen


REFERENCE = Target("numpy")


def _emulated_targets():
    emulated = Target("cupy", label="emulated", tiny=True, environment=emulated_gpu, kind=transfer.CuPy())
    if not find_spec("numba_cuda"):
        return emulated.with_each_kernel()
    simulator.enable()
    simulated = replace(emulated, backend="numba-cuda", label="simulated", environment=simulator.simulated_gpu)
    return emulated.with_each_kernel() + simulated.with_each_kernel()


def _cpu_targets():
    """Lowering settles whether a transpose takes one pass, or cells are rearranged, before any kernel is chosen."""

    def lowered_for(kernel):
        forced = [each for each in cpu.TRANSPOSE_KERNELS if each.name == kernel]
        return patch.multiple(
            cpu,
            prefers_one_pass=lambda problem: any(not each.declines(problem) for each in forced),
            **dict.fromkeys(("prefers_unfolding", "prefers_thinning", "prefers_interleaving"), lambda _: False),
        )

    chosen, *forced = Target("cpu").with_each_kernel()
    return [chosen, *(replace(target, environment=partial(lowered_for, target.kernel)) for target in forced)]


def _hardware_targets():
    targets, capability = [], driver.current_gpu().capability
    for name in hardware.backends():
        own, *others = hardware.kinds(name)
        targets += Target(name, environment=own.side_stream, kind=own).with_each_kernel()
        targets += [Target(name, label=kind.name, environment=kind.side_stream, kind=kind) for kind in others]
    runs_here = {"mma": capability >= 80, "wgmma": capability == 90}
    return [target for target in targets if runs_here.get(target.kernel, True)]


TARGETS = [REFERENCE, *(_hardware_targets() if hardware.has_gpu() else _emulated_targets())]
TARGETS += _cpu_targets()
