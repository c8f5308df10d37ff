"""Numba's compiler, cut down to what our kernels need, and decorators for the functions that they call.

Numba optimises each function and turns it into machine code, and then does both again inside each of its
callers, and theirs. Here a helper is left as LLVM's IR until a kernel links it in, so that is done once.

Helpers have no machine code of their own, so a call from Python does not run one. Test them through a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding as llvm
from numba import types
from numba.core import typed_passes, typing, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase
from numba.core.compiler_machinery import PassManager
from numba.core.types.misc import unliteral

# Those of Numba's default pipeline that plain functions need. The rest are for closures, `with` blocks,
# exceptions, array expressions and the like, which a kernel therefore can't use.
PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,  # for constant indices
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        """One run of LLVM's optimiser. The loops are vectorised by hand, so it need not try."""
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
        builder = llvm.create_pass_builder(self.codegen._tm, options)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()  # or threads would contend for their arrays' reference counts in each row
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        """Left to the kernel."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _TypingContext(typing.Context):
    """Remembers each call's signature. Numba works out even `int + int` several times for each use."""

    def __init__(self, shared: typing.Context) -> None:
        self.__dict__.update(vars(shared))  # so that it sees whatever is registered later
        self.signatures: dict[tuple[Any, ...], Any] = {}

    def resolve_function_type(self, func: Any, args: Any, kws: Any) -> Any:
        if isinstance(func, types.Dispatcher):  # or a helper would be compiled for each constant argument
            args = tuple(map(unliteral, args))
        if kws or not isinstance(func, types.Function):
            return super().resolve_function_type(func, args, kws)
        key = func, *args
        if key not in self.signatures:
            self.signatures[key] = super().resolve_function_type(func, args, kws)
        return self.signatures[key]


_typing_context = functools.cache(_TypingContext)


class _Compiler(CompilerBase):
    def __init__(self, typing_context: typing.Context, *others: Any) -> None:
        super().__init__(_typing_context(typing_context), *others)

    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("nemo_logprobs")
        for each in PASSES:
            manager.add_pass(each)
        manager.finalize()
        return [manager]


class KernelCompiler(_Compiler):
    def compile_extra(self, func: Callable[..., Any]) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class _HelperCompiler(_Compiler):
    def compile_extra(self, func: Callable[..., Any]) -> Any:
        state = self.state
        state.flags.no_compile = True
        state.library = _HelperLibrary(state.targetctx.codegen(), func.__qualname__)
        result = super().compile_extra(func)
        # Callers look a function up by its entry point. It has none, so any distinct built-in stands in.
        key = object().__sizeof__
        state.targetctx.insert_user_function(key, result.fndesc, [state.library])
        return result._replace(entry_point=key)


_OPTIONS = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "pipeline_class": _HelperCompiler,
}
# The first two don't count references to their arrays, and so they can't allocate one.
inline = numba.njit(forceinline=True, _nrt=False, **_OPTIONS)
function = numba.njit(_nrt=False, **_OPTIONS)  # too large to copy into each caller
allocates = numba.njit(forceinline=True, **_OPTIONS)
