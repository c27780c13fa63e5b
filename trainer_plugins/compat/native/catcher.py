"""Calls a C++ function and catches what it throws.

Paddle reports a failed copy or a lost card with a C++ exception. ctypes has no handler for one, so it would abort the
process: no traceback, no `finally`, and no word to the other ranks. A handler has to be machine code, and users need no
compiler, so LLVM, which numba brings, compiles the one below on first use. In C++ it would read:

    int catching(void (*function)(a, b, c, d, e, f), char* text, size_t room, a, b, c, d, e, f) {
      try { function(a, b, c, d, e, f); return 0; }
      catch (const std::exception& error) { strncpy(text, error.what(), room); return 1; }
      catch (...) { return 1; }
    }

All six arguments travel in registers, so a function that takes fewer never sees the rest.
"""

import ctypes
from collections.abc import Callable

from llvmlite import binding as llvm

from trainer_plugins.compat.native import self_tests
from trainer_plugins.compat.native.self_tests import require

ARGUMENTS = 6
_LINKED = ("__gxx_personality_v0", "__cxa_begin_catch", "__cxa_end_catch", "_ZTISt9exception", "strncpy")
FIND_FRAME, _THROW = "_Unwind_Find_FDE", "_ZSt21__throw_runtime_errorPKc"  # for the self-test
RUNTIME_SYMBOLS = (*_LINKED, FIND_FRAME, _THROW)
_TEXT_BYTES = 4096
_SOURCE = """
@_ZTISt9exception = external constant i8
declare i32 @__gxx_personality_v0(...)
declare i8* @__cxa_begin_catch(i8*)
declare void @__cxa_end_catch()
declare i8* @strncpy(i8*, i8*, i64)
declare i32 @llvm.eh.typeid.for(i8*)

define i32 @catching(void (i64, i64, i64, i64, i64, i64)* %function, i8* %text, i64 %room,
                     i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) personality i32 (...)* @__gxx_personality_v0 {
  invoke void %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f) to label %returned unwind label %thrown
returned:
  ret i32 0
thrown:
  %caught = landingpad {i8*, i32} catch i8* @_ZTISt9exception catch i8* null
  %exception = extractvalue {i8*, i32} %caught, 0
  %kind = extractvalue {i8*, i32} %caught, 1
  %error = call i8* @__cxa_begin_catch(i8* %exception)
  %standard = call i32 @llvm.eh.typeid.for(i8* @_ZTISt9exception)
  %is_standard = icmp eq i32 %kind, %standard
  br i1 %is_standard, label %describe, label %end
describe:  ; `what` is the third virtual method, after the two destructors
  %object = bitcast i8* %error to i8* (i8*)***
  %methods = load i8* (i8*)**, i8* (i8*)*** %object
  %slot = getelementptr i8* (i8*)*, i8* (i8*)** %methods, i64 2
  %what = load i8* (i8*)*, i8* (i8*)** %slot
  %message = call i8* %what(i8* %error)
  call i8* @strncpy(i8* %text, i8* %message, i64 %room)
  br label %end
end:
  call void @__cxa_end_catch()
  ret i32 1
}
"""


def address_of(library: ctypes.CDLL, symbol: str) -> int | None:
    """In the library, or in one that it links to."""
    found = getattr(library, symbol, None)
    return None if found is None else ctypes.cast(found, ctypes.c_void_p).value


def compiled(source: str, linked: dict[str, int]) -> llvm.ExecutionEngine:
    """It owns the code. `linked` has the addresses of what the source declares."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for symbol, address in linked.items():
        llvm.add_symbol(symbol, address)
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    engine.finalize_object()
    return engine


def is_known_to_unwinder(find_frame: int, code: int) -> bool:
    bases = (ctypes.c_void_p * 3)()  # which it fills in
    return bool(ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)(find_frame)(code + 1, bases))


class Catcher:
    """For the functions of one library, whose C++ runtime it uses."""

    def __init__(self, library: ctypes.CDLL) -> None:
        with self_tests.testing("catch the exceptions of Paddle's C++"):
            runtime = {symbol: address_of(library, symbol) or 0 for symbol in RUNTIME_SYMBOLS}
            for symbol, address in runtime.items():
                require(address, f"the C++ runtime lacks {symbol}")
            self._engine = compiled(_SOURCE, {symbol: runtime[symbol] for symbol in _LINKED})
            code = self._engine.get_function_address("catching")
            signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * (3 + ARGUMENTS))
            self._catching: Callable[..., int] = signature(code)
            # See Note [Self-tests]. A throw past code that the runtime does not know would abort, so it is asked first.
            require(is_known_to_unwinder(runtime[FIND_FRAME], code), "the C++ runtime does not know the handler")
            require(self.call(runtime[_THROW], b"thrown") == "thrown", "an exception loses its message")

    def call(self, function: int, *arguments: object) -> str | None:
        """What the function at that address has thrown, if anything. It runs without Python's interpreter lock."""
        text = ctypes.create_string_buffer(_TEXT_BYTES)
        if self._catching(function, text, _TEXT_BYTES - 1, *arguments, *[0] * (ARGUMENTS - len(arguments))):
            return text.value.decode(errors="replace").strip() or "an exception with no message"
        return None
