"""Compiles the few functions that have to be machine code. LLVM comes with numba, so users need no compiler."""

import ctypes
from collections.abc import Mapping

from llvmlite import binding as llvm


def address_of(library: ctypes.CDLL, symbol: str) -> int | None:
    """In the library, or in one that it links to."""
    found = getattr(library, symbol, None)
    return None if found is None else ctypes.cast(found, ctypes.c_void_p).value


def compiled(source: str, linked: Mapping[str, int]) -> llvm.ExecutionEngine:
    """`source` is LLVM's assembly, and `linked` has the addresses of what it declares. The engine owns the code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for symbol, address in linked.items():
        llvm.add_symbol(symbol, address)
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    return engine
