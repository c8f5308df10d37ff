"""Decorators for the functions that only kernels call.

Numba optimises each function and turns it into machine code, and then does both again inside each of its
callers, and theirs. These are left as LLVM's IR until a kernel links them in, so that is done once.

They have no machine code of their own, so a call from Python does not run one. Test them through a kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _UnoptimisedLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        """Left to the kernel."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def compile_extra(self, func: Callable[..., Any]) -> Any:
        state = self.state
        state.flags.no_compile = True
        state.library = _UnoptimisedLibrary(state.targetctx.codegen(), func.__qualname__)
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
