// Intercepts calls to functions whose signatures are known only at run time.
//
// Paddle's eager mode calls a kernel through a bare function pointer, cast to that kernel's own signature, so there
// is no closure to put a wrapper in. But under the x86-64 System V convention all of those calls look alike:
// pointers, references and integers fill six registers and then the stack, and floats fill xmm0 to xmm7. One
// function that declares all of these places can take any such call, change it and pass it on.
#pragma once

#include <cstdint>
#include <functional>

namespace emu {

// The arguments of one call.
struct RawCall {
  static constexpr int kRegisterWords = 6;
  static constexpr int kMaxFloats = 7;  // xmm7 carries the number of the thunk
  struct Stack {
    void* words[48];  // more than any kernel takes; the excess is the caller's frame, copied and never used
  };

  void* registers[kRegisterWords];
  double floats[kMaxFloats];
  Stack stack;

  // The argument at `index`, counting only those that are not floats.
  void*& word(int index) { return index < kRegisterWords ? registers[index] : stack.words[index - kRegisterWords]; }

  template <class T>
  T* pointer(int index) {
    return static_cast<T*>(word(index));
  }

  void forward_to(void* function) const;
};

// Returns a function pointer of any signature, which passes its arguments to `handler`.
void* make_thunk(std::function<void(RawCall&)> handler);

}  // namespace emu
