// Named counters that tests read. README.md says what each one means.
#pragma once

#include <cstdint>

namespace emu {

void count(const char* name, int64_t amount = 1);
void count_maximum(const char* name, int64_t value);

// The rest feeds `host_waits`. Paddle synchronises a stream once or twice before each blocking copy, and the
// whole sequence has to count as one wait.

// The host waits for a stream, an event or the device. Asking the same target again at once is the same wait.
void note_wait(const void* target);

// The device got new work, so that the next wait is a new one.
void note_work();

// A copy to the host was issued. A blocking one is a wait, unless it ends one that is already counted.
void note_download(bool blocking);

// Whether a wait of this thread is one that a card's kernel would not make: see below.
bool is_inside_kernel();

// Counts a kernel, and lasts while it runs. CPU kernels such as concat move memory with blocking copies, where a
// card's kernel would not stop the host, so a wait inside a kernel counts only after a copy to the host.
class RunningKernel {
 public:
  RunningKernel();
  ~RunningKernel();

 private:
  bool outer_ignores_waits_;
};

}  // namespace emu
