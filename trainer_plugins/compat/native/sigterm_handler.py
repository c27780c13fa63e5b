"""The handler of SIGTERM, in machine code.

One in Python would run only on the main thread, and only once that has returned from C. It could not tell who sent the
signal either, and Paddle's launcher sends each rank three. In C it would read:

    void on_sigterm(int, siginfo_t* info) {
      int sender = info->si_pid;
      if (getpid() != record->owner) {  // a fork, which the owner's last step or save may need
        bool is_dismissed = sender == record->owner && !is_loader_worker;
        if (record->is_listening && getppid() == record->owner && !is_dismissed)
          return prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (is_loader_worker && sender == getppid()) _exit(0);  // as under Paddle's own handler
        die();
      }
      bool is_relayed = sender == record->launcher && record->relayed++ < 3;
      if (!record->count || is_relayed) {
        record->count |= 1;
        record->same_until = now() + (is_relayed ? 1 s : 50 ms);
      } else if (now() > record->same_until) {
        record->count = 3;
        if (!record->is_held) die();
      }
    }

Signals that come within 50 ms count as one: `timeout`, for one, signals a process and then its group.
"""

import ctypes
from functools import cache
from typing import NamedTuple

from trainer_plugins.compat.native import catcher

SECOND = 3  # `Record.count` after a second signal
_LIBC = ("getpid", "getppid", "prctl", "clock_gettime", "signal", "raise", "_exit")
_SOURCE = """
%Record = type {i32, i32, i32, i32, i32, i32, i64}
@record = global %Record* null
@is_loader_worker = global i32 0
declare i32 @getpid()
declare i32 @getppid()
declare i32 @prctl(i32, ...)
declare i32 @clock_gettime(i32, [2 x i64]*)
declare i8* @signal(i32, i8*)
declare i32 @raise(i32)
declare void @_exit(i32)

define void @die() {
  call i8* @signal(i32 15, i8* null)
  call i32 @raise(i32 15)
  call void @_exit(i32 143)  ; the first process of a container is immune to signals that it does not handle
  ret void
}

define internal i64 @milliseconds() {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, [2 x i64]* %time)
  %both = load [2 x i64], [2 x i64]* %time
  %seconds = extractvalue [2 x i64] %both, 0
  %nanoseconds = extractvalue [2 x i64] %both, 1
  %whole = mul i64 %seconds, 1000
  %part = udiv i64 %nanoseconds, 1000000
  %sum = add i64 %whole, %part
  ret i64 %sum
}

define internal void @in_fork(%Record* %record, i32 %owner, i32 %sender) {
  %listening_at = getelementptr %Record, %Record* %record, i32 0, i32 1
  %listening = load i32, i32* %listening_at
  %is_listening = icmp ne i32 %listening, 0
  %parent = call i32 @getppid()
  %is_child = icmp eq i32 %parent, %owner
  %worker = load i32, i32* @is_loader_worker
  %is_worker = icmp ne i32 %worker, 0
  %is_from_parent = icmp eq i32 %sender, %parent
  %is_from_other = xor i1 %is_from_parent, true
  %is_wanted = or i1 %is_worker, %is_from_other
  %has_owner = and i1 %is_listening, %is_child
  %stays = and i1 %has_owner, %is_wanted
  br i1 %stays, label %stay, label %leave
stay:
  call i32 (i32, ...) @prctl(i32 1, i64 9)
  ret void
leave:
  %is_quiet = and i1 %is_worker, %is_from_parent
  br i1 %is_quiet, label %quietly, label %terminated
quietly:
  call void @_exit(i32 0)
  ret void
terminated:
  call void @die()
  ret void
}

define internal void @in_owner(%Record* %record, i32 %sender) {
  %launcher_at = getelementptr %Record, %Record* %record, i32 0, i32 2
  %relayed_at = getelementptr %Record, %Record* %record, i32 0, i32 3
  %count_at = getelementptr %Record, %Record* %record, i32 0, i32 4
  %held_at = getelementptr %Record, %Record* %record, i32 0, i32 5
  %until_at = getelementptr %Record, %Record* %record, i32 0, i32 6
  %launcher = load i32, i32* %launcher_at
  %is_from_launcher = icmp eq i32 %sender, %launcher
  %more = zext i1 %is_from_launcher to i32
  %relayed = atomicrmw add i32* %relayed_at, i32 %more seq_cst
  %is_early = icmp slt i32 %relayed, 3
  %is_relayed = and i1 %is_from_launcher, %is_early
  %count = load atomic i32, i32* %count_at seq_cst, align 4
  %is_first = icmp eq i32 %count, 0
  %asks = or i1 %is_first, %is_relayed
  %now = call i64 @milliseconds()
  br i1 %asks, label %ask, label %again
ask:
  %span = select i1 %is_relayed, i64 1000, i64 50
  %end = add i64 %now, %span
  store i64 %end, i64* %until_at
  atomicrmw or i32* %count_at, i32 1 seq_cst
  ret void
again:
  %until = load i64, i64* %until_at
  %is_second = icmp sgt i64 %now, %until
  br i1 %is_second, label %second, label %done
second:
  store atomic i32 3, i32* %count_at seq_cst, align 4
  %held = load atomic i32, i32* %held_at seq_cst, align 4
  %is_held = icmp ne i32 %held, 0
  br i1 %is_held, label %done, label %terminated
terminated:
  call void @die()
  ret void
done:
  ret void
}

define void @on_sigterm(i32 %number, i32* %info, i8* %context) {
  %sender_at = getelementptr i32, i32* %info, i32 4
  %sender = load i32, i32* %sender_at
  %record = load %Record*, %Record** @record
  %owner_at = getelementptr %Record, %Record* %record, i32 0, i32 0
  %owner = load i32, i32* %owner_at
  %own = call i32 @getpid()
  %is_owner = icmp eq i32 %own, %owner
  br i1 %is_owner, label %of_owner, label %of_fork
of_owner:
  call void @in_owner(%Record* %record, i32 %sender)
  ret void
of_fork:
  call void @in_fork(%Record* %record, i32 %owner, i32 %sender)
  ret void
}
"""


class Record(ctypes.Structure):
    """What the handler reads and writes. Forks share it with their owner."""

    _fields_ = (
        *((name, ctypes.c_int32) for name in ("owner", "is_listening", "launcher", "relayed", "count", "is_held")),
        ("same_until", ctypes.c_int64),
    )


class Handler(NamedTuple):
    on_sigterm: int  # addresses of functions
    die: int
    record: ctypes.c_void_p  # variables, which each process has for itself
    is_loader_worker: ctypes.c_int32


@cache
def handler() -> Handler:
    libc = ctypes.CDLL(None)
    engine = catcher.compiled(_SOURCE, {name: catcher.address_of(libc, name) or 0 for name in _LIBC})
    found = Handler(
        engine.get_function_address("on_sigterm"),
        engine.get_function_address("die"),
        ctypes.c_void_p.from_address(engine.get_global_value_address("record")),
        ctypes.c_int32.from_address(engine.get_global_value_address("is_loader_worker")),
    )
    engine.detach()  # the code is never freed: a signal may come while Python shuts down
    return found
