// Chunks lie side by side in one range of addresses, so that one system call opens or closes them all.
#include "guard.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "plugin.h"

namespace emu::guard {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kRangeBytes = size_t{1} << 40;  // an address is never used twice

// Under `mutex`.
auto& mutex = *new std::mutex;
char* range = nullptr;
size_t used = 0;
int accesses = 0;

void require(bool success) {
  if (success) return;
  std::perror("emulated device: cannot guard memory");
  std::abort();
}

size_t whole_pages(size_t size) { return (size / kPageBytes + 1) * kPageBytes; }

void protect() {
  if (used) require(mprotect(range, used, accesses ? PROT_READ | PROT_WRITE : PROT_NONE) == 0);
}

}  // namespace

bool is_on() {
  static const bool on = integer_from_environment("EMU_GUARD", 0);
  return on;
}

void* allocate(size_t size) {
  const std::lock_guard lock(mutex);
  if (!range) {
    constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    range = static_cast<char*>(mmap(nullptr, kRangeBytes, PROT_NONE, flags, -1, 0));
    require(range != MAP_FAILED);
  }
  if (whole_pages(size) > kRangeBytes - used) return nullptr;
  char* chunk = range + used;
  used += whole_pages(size);
  protect();
  return chunk;
}

void release(void* chunk, size_t size) { require(madvise(chunk, whole_pages(size), MADV_DONTNEED) == 0); }

Access::Access() {
  if (!is_on()) return;
  const std::lock_guard lock(mutex);
  if (++accesses == 1) protect();
}

Access::~Access() {
  if (!is_on()) return;
  const std::lock_guard lock(mutex);
  if (--accesses == 0) protect();
}

void move_bytes(void* target, const void* source, size_t size) {
  const Access access;
  std::memmove(target, source, size);
}

}  // namespace emu::guard
