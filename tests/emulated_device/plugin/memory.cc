// Device memory: host memory with a limit. Paddle's caching allocator sits on top and asks for whole chunks.
#include <algorithm>
#include <cstdlib>
#include <utility>

#include "counters.h"
#include "guard.h"
#include "plugin.h"
#include "quirks.h"
#include "streams.h"

namespace emu {
namespace {

constexpr size_t kChunkAlignment = 256;
constexpr size_t kTensorGranularity = 64;  // Paddle rounds the size of every tensor up to this
constexpr int kNanByte = 0xFF;             // all ones is a NaN in every floating-point format

size_t capacity = integer_from_environment("EMU_CAP", int64_t{8} << 30);
size_t reserved = 0;

C_Status allocate_aligned(C_Device, void** pointer, size_t size) {
  return posix_memalign(pointer, kChunkAlignment, std::max<size_t>(size, 1)) == 0 ? C_SUCCESS : C_FAILED;
}

C_Status allocate(C_Device device, void** pointer, size_t size) {
  Lock lock = lock_device();
  if (reserved + size > capacity) {
    // Success with a null pointer is what makes Paddle release its cache, try again and then raise MemoryError.
    count("failed_allocations");
    *pointer = nullptr;
    return C_SUCCESS;
  }
  if (guard::is_on()) {
    *pointer = guard::allocate(size);
    if (!*pointer) return C_FAILED;
  } else if (allocate_aligned(device, pointer, size) != C_SUCCESS) {
    return C_FAILED;
  }
  const guard::Access access;
  std::memset(*pointer, kNanByte, size);
  reserved += size;
  return C_SUCCESS;
}

C_Status deallocate(C_Device, void* pointer, size_t size) {
  Lock lock = lock_device();
  finish_all_streams();  // a copy that is held back may still use this chunk
  guard::is_on() ? guard::release(pointer, size) : std::free(pointer);
  reserved -= size;
  return C_SUCCESS;
}

}  // namespace

void install_memory(C_DeviceInterface& callbacks) {
  callbacks.device_memory_allocate = allocate;
  callbacks.device_memory_deallocate = deallocate;
  callbacks.host_memory_allocate = allocate_aligned;
  callbacks.host_memory_deallocate = [](C_Device, void* pointer, size_t) {
    std::free(pointer);
    return C_SUCCESS;
  };
  callbacks.device_memory_stats = [](C_Device, size_t* total, size_t* available) {
    Lock lock = lock_device();
    if (is_broken()) return C_FAILED;
    *total = capacity;
    *available = capacity - std::min(reserved, capacity);
    return C_SUCCESS;
  };
  callbacks.device_min_chunk_size = [](C_Device, size_t* size) {
    *size = kTensorGranularity;
    return C_SUCCESS;
  };
}

EMU_EXPORT int64_t emu_exchange_capacity(int64_t bytes) {
  Lock lock = lock_device();
  return std::exchange(capacity, bytes);
}

}  // namespace emu
