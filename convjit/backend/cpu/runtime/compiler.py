"""Numba's compiler, cut down to what routines need. This is the one module that uses Numba's private interfaces.

Routines only compute on words, so we load none of Numba's library, run few of its passes, and optimise once. That
takes a third of the time of `@njit`, and Numba's settings for users' own code do not slow ours.
"""

import ctypes
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial, reduce
from importlib import import_module
from itertools import count
from types import BuiltinFunctionType, ModuleType
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, config, cpu, typed_passes, typing, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.imputils import lower_constant as lower_constant
from numba.core.typing.templates import AttributeTemplate as AttributeTemplate
from numba.extending import lower_builtin, models, register_model
from numba.np.ufunc import parallel

from convjit import hosting

WORD_TYPE = ir.IntType(64)

_PRIMITIVE_NUMBERS = count()  # Numba tells types apart by name
_LAYER_MODULES = {"omp": "omppool", "tbb": "tbbpool", "workqueue": "workqueue"}
# Numba's prange takes the GIL in order to release it. Ours runs without, so those calls go to a harmless function.
_LAYER_SYMBOLS = {"numba_parallel_for": "parallel_for", "get_num_threads": "get_num_threads"} | dict.fromkeys(
    ("PyGILState_Ensure", "PyGILState_Release", "PyEval_SaveThread", "PyEval_RestoreThread"), "get_thread_id"
)

hosting.hold_during_forks(global_compiler_lock, llvm.ffi.lib._lock)


class _Library(codegen.JITCodeLibrary):
    """Only collects LLVM code."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Codegen(codegen.JITCPUCodegen):
    _library_class = _Library

    def _customize_tm_options(self, options: dict[str, Any]) -> None:
        super()._customize_tm_options(options)
        options["opt"] = 3


@cache
def _without_overloads(registry: Any) -> Any:
    """Numba's `@overload`s and intrinsics start its own target, which loads its whole library."""

    def is_plain(template: Any) -> bool:
        return not hasattr(template, "_overload_func") and not hasattr(template, "_definition_func")

    plain = typing.templates.Registry()
    plain.functions += filter(is_plain, registry.functions)
    plain.attributes += filter(is_plain, registry.attributes)
    plain.globals += [entry for entry in registry.globals if all(map(is_plain, getattr(entry[1], "templates", ())))]
    return plain


class _Operator(types.Function):
    """Nearly all calls are the same few operators on words, so each is resolved once."""

    def get_call_type(self, _context: Any, arguments: Any, keywords: Any) -> Any:
        return _resolve_operator(self, (*map(types.unliteral, arguments),))


@cache
def _resolve_operator(function: _Operator, arguments: Any) -> Any:
    return types.Function.get_call_type(function, _TYPING, arguments, {})


class _Typing(typing.Context):
    def install_registry(self, registry: Any) -> None:
        super().install_registry(_without_overloads(registry))

    def load_additional_registries(self) -> None:
        pass

    def resolve_value_type(self, value: Any) -> Any:
        value = _BUILTINS.get(id(value), value)
        if isinstance(value, Primitive):
            return value
        kind = super().resolve_value_type(value)
        return _Operator(kind.templates) if getattr(value, "__module__", "") == "_operator" else kind

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(function, BuiltinFunctionType):
            function = self.resolve_value_type(function)
        return super().resolve_function_type(function, arguments, keywords)


class _Target(cpu.CPUContext):
    def init(self) -> None:
        self.is32bit, self._internal_codegen = False, _CODEGEN

    def load_additional_registries(self) -> None:
        from numba.cpython import iterators, numbers, rangeobj, tupleobj  # noqa: F401

    def is_true(self, builder: Any, kind: Any, value: Any) -> Any:
        return builder.icmp_unsigned("!=", value, value.type(0))

    def post_lowering(self, module: Any, library: Any) -> None:
        pass


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = PassManager("routine")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            typed_passes.NopythonTypeInference,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]


class Primitive(types.Callable, types.Dummy):
    """A function whose instructions we emit. `numba.extending.intrinsic` would load Numba's whole library.

    `declare(*argument_types)` gives the types of the result and of the arguments, and `emit(builder, *values)`.
    """

    def __init__(self, declare: Callable[..., tuple[Any, Sequence[Any], Callable[..., Any]]]) -> None:
        self.declare = declare
        super().__init__(f"{declare.__name__}#{next(_PRIMITIVE_NUMBERS)}")

    def get_call_type(self, _context: Any, arguments: Any, _keywords: Any) -> Any:
        result, parameters, _ = self.declare(*arguments)
        return result(*parameters).replace(recvr=self)

    def get_call_signatures(self) -> tuple[Any, bool]:
        return (), False

    def get_impl_key(self, _signature: Any) -> Any:
        return Primitive


register_model(Primitive)(models.OpaqueModel)


@lower_builtin(Primitive, Primitive, types.VarArg(types.Any))
def _emit_primitive(_context: Any, builder: Any, signature: Any, values: Any) -> Any:
    primitive, *parameters = signature.args
    return primitive.declare(*parameters)[2](builder, *values[1:])


def _widened(kind: Any) -> Any:
    return types.intp if isinstance(kind, types.Integer | types.Boolean) else kind


def on_words(emit: Callable[..., Any]) -> Any:
    """A primitive that gives a word, from `emit(builder, *words)`. A record or a routine stands for its address."""

    def declare(*arguments: Any) -> Any:
        return types.intp, [*map(_widened, arguments)], lambda *values: emit(*values) or WORD_TYPE(0)

    declare.__name__ = emit.__name__
    return Primitive(declare)


def _extreme(comparison: str, builder: Any, *words: Any) -> Any:
    return reduce(lambda a, b: builder.select(builder.icmp_signed(comparison, a, b), a, b), words)


def _truth(kind: Any) -> Any:
    return types.boolean, [kind], lambda builder, value: _TARGET.is_true(builder, kind, value)


# Numba would compile its own versions of these with `@njit`.
_BUILTINS = {
    id(min): on_words(lambda *values: _extreme("<", *values)),
    id(max): on_words(lambda *values: _extreme(">", *values)),
    id(bool): Primitive(_truth),
}

_CODEGEN = _Codegen("convjit")
_TRIPLE, CPU_NAME, _FEATURES = _CODEGEN.magic_tuple()
_TYPING = _Typing()
_TARGET = _Target(_TYPING, "cpu")


def helper(function: Callable[..., Any]) -> Any:
    """Code that routines share, which is compiled into each of them."""
    compiled = cache(partial(_compile, function))

    def declare(*arguments: Any) -> Any:
        result = compiled((*map(_widened, arguments),))

        def emit(builder: Any, *values: Any) -> Any:
            _TARGET.add_linking_libs([result.library])
            return _TARGET.call_internal_no_propagate(builder, result.fndesc, result.signature, values)[1]

        return result.signature.return_type, result.signature.args, emit

    declare.__name__ = function.__name__
    return Primitive(declare)


def _compile(function: Any, parameters: Sequence[Any], uses_prange: bool = False) -> Any:
    # No allocation, no exception and no Python object: nothing in a routine needs the interpreter or its lock.
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model, flags.auto_parallel = False, "numpy", cpu.ParallelOptions(uses_prange)
    if uses_prange:
        import_module("numba.np.arrayobj")
    pipeline = compiler.Compiler if uses_prange else _Pipeline
    return compiler.compile_extra(_TYPING, _TARGET, function, (*parameters,), None, flags, {}, pipeline_class=pipeline)


def settings() -> tuple[Any, ...]:
    """All that the machine code depends on, beside our source."""
    checks = config.BOUNDSCHECK, config.DEBUG_JIT, config.DEBUG_NRT, getattr(config, "JIT_COVERAGE", 0)
    objects = sys.implementation.cache_tag, object.__basicsize__  # routines read Python's tuples
    return objects, numba.__version__, llvmlite.__version__, _TRIPLE, CPU_NAME, _FEATURES, checks


def translate(function: Any, parameters: Sequence[Any], symbol: str, uses_prange: bool = False) -> Any:
    """An optimised LLVM module, in which `symbol` is `function` as a C function of words."""
    with _compiling():
        module = _lower(function, parameters, symbol, uses_prange)
    for each in (*module.functions, *module.global_variables):
        if uses_prange and each.name in _LAYER_SYMBOLS:
            each.name = f"convjit_{each.name}"
        elif each.name != symbol and not each.is_declaration:
            each.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(_CODEGEN._tm, options)
    passes.getModulePassManager().run(module, passes)
    return module


@contextmanager
def _compiling() -> Iterator[None]:
    with global_compiler_lock:
        # Numba reads its environment again for each compilation, and raises if NUMBA_NUM_THREADS has changed.
        reload_config, config.reload_config, collects = config.reload_config, lambda: None, gc.isenabled()
        gc.disable()  # which would take a fifth of the time, in a large program
        try:
            yield
        finally:
            config.reload_config = reload_config
            if collects:
                gc.enable()


def _lower(function: Any, parameters: Sequence[Any], symbol: str, uses_prange: bool) -> Any:
    result = _compile(function, parameters, uses_prange)
    entry = ir.Function(
        _TARGET.create_module(symbol), ir.FunctionType(WORD_TYPE, [WORD_TYPE] * len(parameters)), symbol
    )
    builder = ir.IRBuilder(entry.append_basic_block())
    _, value = _TARGET.call_internal_no_propagate(builder, result.fndesc, result.signature, entry.args)
    returned = result.signature.return_type
    builder.ret(WORD_TYPE(0) if returned == types.none else _TARGET.cast(builder, value, returned, types.intp))
    module = llvm.parse_assembly(str(entry.module))
    result.library.finalize()
    module.link_in(result.library._final_module)
    return module


def machine_code(module: Any) -> bytes:
    return _CODEGEN._tm.emit_object(module)


def assembly(source: str) -> str:
    """What some LLVM code becomes on this processor."""
    return _CODEGEN._tm.emit_assembly(llvm.parse_assembly(source))


def load(code: bytes, symbol: str) -> int:
    """The address of `symbol`, once its machine code is in this process."""
    engine = _CODEGEN._engine._ee
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    return engine.get_function_address(symbol)


def is_prange_body(function: ir.Function) -> bool:
    return "parfor_gufunc" in function.name


def threading_layer(name: str) -> ModuleType:
    """Its attributes are the addresses of its C functions."""
    return import_module(f"numba.np.ufunc.{_LAYER_MODULES[name]}")


def started_layer() -> ModuleType | None:
    """The threading layer that runs users' own `prange` loops, if Numba has started one."""
    return threading_layer(numba.threading_layer()) if parallel._is_initialized else None


def run_prange_on(layer: ModuleType) -> None:
    """Choose the threading layer for the `prange` loops of routines, before any is loaded."""
    if layer is not started_layer():  # this only tells it which process it is in
        ctypes.CFUNCTYPE(None, ctypes.c_int)(layer.launch_threads)(0)
    for symbol, attribute in _LAYER_SYMBOLS.items():
        llvm.add_symbol(f"convjit_{symbol}", getattr(layer, attribute))
