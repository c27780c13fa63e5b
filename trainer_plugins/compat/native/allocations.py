"""Hears of every allocation on a device, in time to make room for it.

Note [Inside the allocator]
An operator that runs out of memory has done a part of its work, and the user's code around it may have done anything.
So neither can be run again. The only safe place to make room is inside the request for memory, which Paddle offers to
its own C++ alone. But each device's outermost allocator is an object with a table of methods, and we give it a copy of
that table, in which two methods are replaced. In C++ they would read:

    Allocation* allocate(Allocator* self, size_t size) {
      if (live + size > limit) ask(size, false);
      while (true) {
        try { auto* result = original(self, size); live += result->size; peak = max(peak, live); return result; }
        catch (...) { if (!ask(size, true)) throw; }
      }
    }
    void free(Allocator* self, Allocation* allocation) {
      live -= allocation->size;
      if (allocation->size <= usual) return original(self, allocation);
      free_idle_chunk = true; original(self, allocation); free_idle_chunk = as_set;
    }

`ask` calls Python. That allocator holds no lock, so Python may free tensors there. Threads that Python does not know,
such as that of Paddle's reader, never ask: whoever has the interpreter's lock may be waiting for them.
"""

import atexit
import ctypes
import re
import sys
from collections.abc import Callable

import paddle

from trainer_plugins.compat.native import catcher, idle_chunks, references, self_tests, symbols
from trainer_plugins.compat.native.self_tests import WORD, require
from trainer_plugins.compat.paddle import tensors

Listener = Callable[[int, bool], bool]  # gets the bytes and whether they were refused. True has them tried again

_PURPOSE = "hear of the device's allocations"
_ALLOCATE = symbols.Function(_PURPOSE, "_ZN6paddle6memory10allocation13StatAllocator12AllocateImplEm")
_FREE = symbols.Function(_PURPOSE, "_ZN6paddle6memory10allocation13StatAllocator8FreeImplEPN3phi10AllocationE")
_FACADE = symbols.Function(_PURPOSE, "_ZN6paddle6memory10allocation15AllocatorFacade8InstanceEv")
_OF_PLACE = symbols.Function(_PURPOSE, "_ZN6paddle6memory10allocation15AllocatorFacade12GetAllocatorERKN3phi5PlaceE")
_CONTEXTS = symbols.Function(_PURPOSE, "_ZN3phi17DeviceContextPool8InstanceEv")
_CONTEXT = symbols.Function(_PURPOSE, "_ZN3phi17DeviceContextPool3GetERKNS_5PlaceE")
_OF_CONTEXT = symbols.Function(_PURPOSE, "_ZNK3phi13DeviceContext12GetAllocatorEv")
_RUNTIME = "__gxx_personality_v0", "__cxa_begin_catch", "__cxa_end_catch", "__cxa_rethrow"
_THREAD_STATE = "PyGILState_GetThisThreadState"
_METHODS, _HEAD = 32, 2  # more than a table has; and the words before its first method, which name the class
_SAMPLE_BYTES = 5 * 4096  # a multiple of any allocator's alignment
_SOURCE = """
declare i32 @__gxx_personality_v0(...)
declare i8* @__cxa_begin_catch(i8*)
declare void @__cxa_end_catch()
declare void @__cxa_rethrow()
declare i8* @PyGILState_GetThisThreadState()

define private i64* @figure(i64 %number) {
  %all = inttoptr i64 FIGURES to i64*
  %one = getelementptr i64, i64* %all, i64 %number
  ret i64* %one
}
define private i64 @size_of(i8* %allocation) {
  %field = getelementptr i8, i8* %allocation, i64 SIZE_OFFSET
  %typed = bitcast i8* %field to i64*
  %size = load i64, i64* %typed
  ret i64 %size
}
define private i1 @ask(i64 %size, i32 %was_refused) {
  %at = call i64* @figure(i64 3)
  %address = load atomic i64, i64* %at monotonic, align 8
  %is_set = icmp ne i64 %address, 0
  br i1 %is_set, label %listening, label %no
listening:
  %thread = call i8* @PyGILState_GetThisThreadState()
  %is_known = icmp ne i8* %thread, null
  br i1 %is_known, label %known, label %no
known:
  %listener = inttoptr i64 %address to i32 (i64, i32)*
  %answer = call i32 %listener(i64 %size, i32 %was_refused)
  %yes = icmp eq i32 %answer, 1
  ret i1 %yes
no:
  ret i1 false
}
define i8* @allocate(i8* %self, i64 %size) personality i32 (...)* @__gxx_personality_v0 {
  %live = call i64* @figure(i64 0)
  %peak = call i64* @figure(i64 1)
  %limit = call i64* @figure(i64 2)
  %before = load atomic i64, i64* %live monotonic, align 8
  %most = load atomic i64, i64* %limit monotonic, align 8
  %wanted = add i64 %before, %size
  %is_over = icmp sgt i64 %wanted, %most
  br i1 %is_over, label %warn, label %try
warn:
  call i1 @ask(i64 %size, i32 0)
  br label %try
try:
  %original = inttoptr i64 ALLOCATE to i8* (i8*, i64)*
  %result = invoke i8* %original(i8* %self, i64 %size) to label %given unwind label %refused
given:
  %bytes = call i64 @size_of(i8* %result)
  %earlier = atomicrmw add i64* %live, i64 %bytes monotonic
  %now = add i64 %earlier, %bytes
  atomicrmw max i64* %peak, i64 %now monotonic
  ret i8* %result
refused:
  %caught = landingpad {i8*, i32} catch i8* null
  %exception = extractvalue {i8*, i32} %caught, 0
  call i8* @__cxa_begin_catch(i8* %exception)
  %has_room = call i1 @ask(i64 %size, i32 1)
  br i1 %has_room, label %again, label %rethrow
again:
  call void @__cxa_end_catch()
  br label %try
rethrow:
  invoke void @__cxa_rethrow() to label %never unwind label %leave
leave:
  %leaving = landingpad {i8*, i32} cleanup
  call void @__cxa_end_catch()
  resume {i8*, i32} %leaving
never:
  unreachable
}
define void @release(i8* %self, i8* %allocation) {
  %live = call i64* @figure(i64 0)
  %bytes = call i64 @size_of(i8* %allocation)
  atomicrmw sub i64* %live, i64 %bytes monotonic
  %original = inttoptr i64 FREE to void (i8*, i8*)*
  %usual = call i64* @figure(i64 4)
  %largest = load atomic i64, i64* %usual monotonic, align 8
  %is_unusual = icmp sgt i64 %bytes, %largest
  br i1 %is_unusual, label %to_device, label %to_cache
to_cache:
  call void %original(i8* %self, i8* %allocation)
  ret void
to_device:
  %flag = inttoptr i64 IDLE_FLAG to i8*
  store volatile i8 1, i8* %flag
  call void %original(i8* %self, i8* %allocation)
  store volatile i8 IDLE_SETTING, i8* %flag
  ret void
}
"""


class _Figures(ctypes.Structure):
    """In the order of `@figure`. Bytes count from when the tap began, so only their differences mean anything."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("live", "peak", "limit", "listener", "usual"))


class Tap:
    """On the current device, for the rest of the process. See Note [Inside the allocator].

    Raises:
        RuntimeError: This Paddle's allocator is not as expected. It has then been left alone.
    """

    def __init__(self) -> None:
        self.listener: Listener = lambda *_: False  # it must not raise
        self._figures = _Figures(limit=sys.maxsize, usual=sys.maxsize)
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int32)(self._ask)
        self._tables: list[object] = []
        with self_tests.testing(_PURPOSE):
            sample = tensors.empty(_SAMPLE_BYTES, paddle.uint8)
            originals = symbols.address(_ALLOCATE), symbols.address(_FREE)
            allocators = _allocators_of(sample.place)
            tables = {one: self_tests.words(self_tests.word(one) - _HEAD * WORD, _METHODS) for one in allocators}
            require(all(set(originals) <= set(table) for table in tables.values()), "the allocator is of another kind")
            replaced = dict(zip(originals, self._compile(_size_offset(sample)), strict=True))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # tensors are freed until the very end of the process
        atexit.register(setattr, self._figures, "listener", 0)
        self._figures.listener = ctypes.cast(self._callback, ctypes.c_void_p).value
        for allocator, table in tables.items():
            own = (ctypes.c_ssize_t * _METHODS)(*[replaced.get(word, word) for word in table])
            self._tables.append(own)
            ctypes.c_size_t.from_address(allocator).value = ctypes.addressof(own) + _HEAD * WORD

    def ask_after(self, size: int | None) -> None:
        """The listener hears of each request with which tensors would take that much more than now. None: of none."""
        self._figures.limit = sys.maxsize if size is None else self._figures.live + size

    def cache_up_to(self, size: int | None) -> None:
        """Larger tensors go back to the device as they are freed. A small one would settle in their chunk for good."""
        self._figures.usual = sys.maxsize if size is None else size

    def restart_peak(self) -> None:
        self._figures.peak = self._figures.live

    def peak_over_now(self) -> int:
        return self._figures.peak - self._figures.live

    def _ask(self, size: int, was_refused: int) -> bool:
        return self.listener(size, bool(was_refused))

    def _compile(self, size_offset: int) -> list[int]:
        """The addresses of the two methods."""
        names = (*_RUNTIME, "_Unwind_Resume", catcher.FIND_FRAME)
        linked = {name: catcher.address_of(symbols.library(), name) or 0 for name in names}
        linked[_THREAD_STATE] = catcher.address_of(ctypes.pythonapi, _THREAD_STATE) or 0
        require(all(linked.values()), "the C++ runtime lacks a function")
        numbers = {"FIGURES": ctypes.addressof(self._figures), "SIZE_OFFSET": size_offset}
        numbers |= {"ALLOCATE": symbols.address(_ALLOCATE), "FREE": symbols.address(_FREE)}
        numbers |= {"IDLE_FLAG": symbols.address(idle_chunks.FLAG), "IDLE_SETTING": int(idle_chunks.setting())}
        self._engine = catcher.compiled(re.sub("|".join(numbers), lambda name: str(numbers[name[0]]), _SOURCE), linked)
        methods = [self._engine.get_function_address(name) for name in ("allocate", "release")]
        require(catcher.is_known_to_unwinder(linked[catcher.FIND_FRAME], methods[0]), "exceptions would abort")
        return methods


def _allocators_of(place: object) -> set[int]:
    """Operators ask their context's, and copies that of the place. As a rule the two are one."""

    def call(function: symbols.Function, *arguments: int) -> int:
        return ctypes.CFUNCTYPE(*[ctypes.c_void_p] * (1 + len(arguments)))(symbols.address(function))(*arguments)

    native = references.native(place)
    shared_pointer = call(_OF_PLACE, call(_FACADE), native)
    return {self_tests.word(shared_pointer), call(_OF_CONTEXT, call(_CONTEXT, call(_CONTEXTS), native))}


def _size_offset(sample: tensors.Tensor) -> int:
    """In an allocation, the size follows the address."""
    allocation = self_tests.word(references.native(sample) + references.MEMORY_POINTER)
    offset = self_tests.offset_of(sample.data_ptr(), allocation, 4, "an allocation's address") + WORD
    require(0 <= self_tests.word(allocation + offset) - _SAMPLE_BYTES < _SAMPLE_BYTES, "a size is not where expected")
    return offset
