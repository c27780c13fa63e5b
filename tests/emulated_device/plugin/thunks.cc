#include "thunks.h"

#include <stdexcept>
#include <vector>

// A table of 16384 functions, 16 bytes each. Each puts its own number into xmm7 and jumps to emu_dispatch, which
// so finds the caller's arguments and return address untouched.
asm(R"(
  .pushsection .text
  .balign 16
  .hidden emu_thunk_table, emu_dispatch
  .globl emu_thunk_table
emu_thunk_table:
  .set .Lnumber, 0
  .rept 16384
    movl $.Lnumber, %eax
    movd %eax, %xmm7
    jmp emu_dispatch
    .balign 16
    .set .Lnumber, .Lnumber + 1
  .endr
  .popsection
)");
extern "C" char emu_thunk_table[];

namespace emu {
namespace {

constexpr size_t kThunkCount = 16384;
constexpr size_t kThunkBytes = 16;

auto& handlers = *new std::vector<std::function<void(RawCall&)>>;

}  // namespace

extern "C" __attribute__((used)) void emu_dispatch(void* rdi, void* rsi, void* rdx, void* rcx, void* r8, void* r9,
                                                   double xmm0, double xmm1, double xmm2, double xmm3, double xmm4,
                                                   double xmm5, double xmm6, double xmm7, RawCall::Stack stack) {
  RawCall call{{rdi, rsi, rdx, rcx, r8, r9}, {xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6}, stack};
  uint64_t number;
  __builtin_memcpy(&number, &xmm7, sizeof number);
  handlers[number](call);
}

void RawCall::forward_to(void* function) const {
  using AnySignature = void (*)(void*, void*, void*, void*, void*, void*,  //
                                double, double, double, double, double, double, double, Stack);
  reinterpret_cast<AnySignature>(function)(
      registers[0], registers[1], registers[2], registers[3], registers[4], registers[5],  //
      floats[0], floats[1], floats[2], floats[3], floats[4], floats[5], floats[6], stack);
}

void* make_thunk(std::function<void(RawCall&)> handler) {
  if (handlers.size() == kThunkCount) throw std::length_error("emulated device: enlarge the table in thunks.cc");
  handlers.push_back(std::move(handler));
  return emu_thunk_table + kThunkBytes * (handlers.size() - 1);
}

}  // namespace emu
