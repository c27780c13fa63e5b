// With EMU_GUARD=1 the host cannot touch device memory: its pages are open only while the device works on them.
#pragma once

#include <cstddef>

namespace emu::guard {

bool is_on();

// Chunks of guarded memory. `allocate` returns null when there is no room.
void* allocate(size_t size);
void release(void* chunk, size_t size);

// Opens all device memory, to every thread, for as long as one of these exists. It never takes the device lock.
class Access {
 public:
  Access();
  ~Access();
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
};

// A memmove that the device makes.
void move_bytes(void* target, const void* source, size_t size);

}  // namespace emu::guard
