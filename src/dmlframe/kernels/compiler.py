"""numba's compiler, less the work that gains a kernel nothing.

The hooks are not public. Each only leaves work out, so where numba stops calling one, compiling is merely slower.
"""

from __future__ import annotations

import gc
from typing import Any

from numba.core import codegen, compiler


class KernelCompiler(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        """Compiling makes millions of objects, and the collector would walk them again and again."""
        collecting = gc.isenabled()
        try:
            gc.disable()
            return super().compile_extra(function)
        finally:
            if collecting:
                gc.enable()

    def define_pipelines(self) -> Any:
        """Kernels have no array expressions to fuse, and few have closures."""
        idle = {"NopythonRewrites"}
        if not any(hasattr(constant, "co_code") for constant in self.state.func_id.code.co_consts):
            idle.add("InlineClosureLikes")
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [each for each in pipeline.passes if each[0].__name__ not in idle]
            pipeline.finalize()
        return pipelines


class StepCompiler(KernelCompiler):
    def define_pipelines(self) -> Any:
        self.state.library = _ForLinking(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()


class _ForLinking(codegen.JITCodeLibrary):
    """A step is optimised within each kernel that calls it. On its own it needs neither that nor machine code."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for function in self._final_module.functions:
            if not function.is_declaration and function.linkage.name in ("external", "linkonce_odr"):
                function.linkage = "available_externally"
                self._shared_module.get_function(function.name).linkage = "linkonce_odr"
