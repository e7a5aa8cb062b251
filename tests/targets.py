"""What the suite runs on: each back end with the dispatcher's own choice, and with each of its kernels forced."""

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np

from convjit import backend, dispatch


def _unchanged(array):
    return array


@dataclass(frozen=True)
class Target:
    backend: str
    kernel: str | None = None  # taken wherever it does not decline
    label: str = ""  # tells apart targets on one back end
    tiny: bool = False  # so slow that it gets few problems, and only tiny ones
    environment: Callable[[], AbstractContextManager] = nullcontext  # in force while the back end is loaded or run
    to_device: Callable = _unchanged  # takes a NumPy array with any strides
    to_host: Callable = _unchanged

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
        with self.active(dry=True) as chosen:
            function(*arguments, **options, backend=self.backend)
        return self._reached(chosen)

    def call(self, function, *arguments, **options):
        """Call `function` on the device's copies of the NumPy arrays, and bring its result and `out` back."""
        moved = {id(a): self.to_device(a) for a in (*arguments, *options.values()) if isinstance(a, np.ndarray)}
        result = function(
            *(moved.get(id(value), value) for value in arguments),
            **{name: moved.get(id(value), value) for name, value in options.items()},
        )
        result, out = self.to_host(result), options.get("out")
        if out is None or result is out:
            return result
        out[...] = result
        return out

    @contextmanager
    def active(self, dry=False):
        """Force the kernel, and yield a list that grows by the name of each kernel that is planned."""
        chosen, cheapest = [], dispatch.choose

        def choose(kernels, problem):
            forced = [kernel for kernel in kernels if kernel.name == self.kernel and not kernel.declines(problem)]
            kernel = cheapest(forced or kernels, problem)
            chosen.append(kernel.name)
            return kernel._replace(plan=lambda _: lambda *_: None) if dry else kernel

        dispatch.cached_plan.cache_clear()
        try:
            with self.environment(), patch.object(dispatch, "choose", choose):
                yield chosen
        finally:
            dispatch.cached_plan.cache_clear()

    def _reached(self, chosen):
        return self.kernel is None or self.kernel in chosen


REFERENCE = Target("numpy")
TARGETS = [REFERENCE]
if (__import__("pathlib").Path(backend.__file__).parent / "cpu").exists():
    TARGETS += Target("cpu").with_each_kernel()
