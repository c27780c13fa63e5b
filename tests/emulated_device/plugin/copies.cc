// Copies to, from and within the device. Every byte that crosses between host and device passes through `copy`.
#include <map>
#include <utility>

#include "counters.h"
#include "guard.h"
#include "link.h"
#include "paddle/phi/common/memory_utils.h"
#include "plugin.h"
#include "quirks.h"
#include "streams.h"
#include "timing.h"

namespace emu {
namespace {

enum class Direction { kToDevice, kToHost, kWithinDevice };
enum class Laziness { kNone = 0, kSideStreams = 1, kAllStreams = 2 };

Laziness laziness = static_cast<Laziness>(integer_from_environment("EMU_LAZY", 0));

auto& locked_pages = *new std::map<uintptr_t, size_t>;  // sizes by address

bool is_locked(const void* host, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(host);
  const auto after = locked_pages.upper_bound(address);
  if (after == locked_pages.begin()) return false;
  const auto& [start, length] = *std::prev(after);
  return address + size <= start + length;
}

void count_transfer(Direction direction, size_t size, bool blocking) {
  const bool to_host = direction == Direction::kToHost;
  count(to_host ? "d2h_copies" : "h2d_copies");
  count(to_host ? "d2h_bytes" : "h2d_bytes", size);
  count_maximum("largest_copy", size);
  if (to_host) note_download(blocking);
}

// A copy without a stream is a blocking one.
template <Direction direction>
C_Status copy(C_Device, C_Stream stream, void* target, const void* source, size_t size) {
  Lock lock = lock_device();
  constexpr bool crosses = direction != Direction::kWithinDevice;
  if (stream && is_broken()) return C_FAILED;
  if (direction == Direction::kToDevice && stream && stream->is_side_stream && !is_locked(source, size)) {
    count("pageable_h2d_bytes", size);
  }
  if (crosses) count_transfer(direction, size, /*blocking=*/!stream);
  if (!crosses) count("d2d_bytes", size);
  note_work();

  const auto move_bytes = [=] { guard::move_bytes(target, source, size); };
  constexpr bool to_host = direction == Direction::kToHost;
  // A copy within the device is never held back: CPU kernels issue them, and read the result at once.
  if (timing::is_on() && is_inside_kernel()) {
    move_bytes();
  } else if (crosses && link::is_limited() && stream) {
    stream->busy_until = link::send(to_host, target, source, size, stream->busy_until);
  } else if (crosses && link::is_limited()) {
    const link::Time due = link::send(to_host, target, source, size, {});
    lock.unlock();
    link::wait_for(due);
  } else if (crosses && stream && holds_work_back(stream)) {
    count("deferred");
    stream->queue->push(move_bytes);
  } else {
    enter_stream(stream);
    move_bytes();
  }
  return C_SUCCESS;
}

template <Direction direction>
C_Status blocking_copy(C_Device device, void* target, const void* source, size_t size) {
  return copy<direction>(device, nullptr, target, source, size);
}

// CPU kernels such as concat copy row by row, and Paddle starts a thread for each copy within a custom device.
void shorten_copies_of_kernels() {
  static_assert(sizeof(phi::MemoryUtils) == sizeof(phi::MemoryInterface*), "its only member is the table of methods");
  phi::MemoryInterface& methods = **reinterpret_cast<phi::MemoryInterface**>(&phi::MemoryUtils::Instance());
  static const auto stock = methods.copy;
  methods.copy = [](phi::Place to, void* target, phi::Place from, const void* source, size_t size) {
    if (!is_inside_kernel() || to != from || to.GetType() != phi::AllocationType::CUSTOM) {
      return stock(to, target, from, source, size);
    }
    blocking_copy<Direction::kWithinDevice>(nullptr, target, source, size);
  };
}

}  // namespace

bool holds_work_back(C_Stream stream) {
  if (link::is_limited()) return false;
  return laziness == Laziness::kAllStreams || (laziness == Laziness::kSideStreams && stream->is_side_stream);
}

void install_copies(C_DeviceInterface& callbacks) {
  shorten_copies_of_kernels();
  callbacks.memory_copy_h2d = blocking_copy<Direction::kToDevice>;
  callbacks.memory_copy_d2h = blocking_copy<Direction::kToHost>;
  callbacks.memory_copy_d2d = blocking_copy<Direction::kWithinDevice>;
  callbacks.async_memory_copy_h2d = copy<Direction::kToDevice>;
  callbacks.async_memory_copy_d2h = copy<Direction::kToHost>;
  callbacks.async_memory_copy_d2d = copy<Direction::kWithinDevice>;
}

EMU_EXPORT void emu_lock_pages(uintptr_t address, size_t size) {
  Lock lock = lock_device();
  locked_pages[address] = size;
}

EMU_EXPORT void emu_unlock_pages(uintptr_t address) {
  Lock lock = lock_device();
  locked_pages.erase(address);
}

EMU_EXPORT int64_t emu_exchange_laziness(int64_t mode) {
  Lock lock = lock_device();
  finish_all_streams();  // no copy outlives the mode that held it back
  return static_cast<int64_t>(std::exchange(laziness, static_cast<Laziness>(mode)));
}

}  // namespace emu
