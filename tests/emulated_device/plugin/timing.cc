#include "timing.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "counters.h"
#include "streams.h"

namespace emu::timing {
namespace {

using Clock = std::chrono::steady_clock;  // the same in all processes of a machine

std::atomic<int64_t> product_speed = 0;  // elements of weights a second
int64_t collective_speed = 0;            // bytes a second
link::Time network_free_at;

}  // namespace

bool is_on() { return product_speed > 0; }

void book_products(C_Stream stream, int64_t elements) {
  Lock lock = lock_device();
  const auto duration = link::duration_of(elements, product_speed);
  count("product_nanoseconds", std::chrono::nanoseconds(duration).count());
  stream->busy_until = std::max(Clock::now(), stream->busy_until) + duration;
}

link::Time ready_for_collective(C_Stream stream) {
  Lock lock = lock_device();
  return std::max({Clock::now(), stream->busy_until, network_free_at});
}

void book_collective(C_Stream stream, link::Time start, size_t bytes) {
  Lock lock = lock_device();
  stream->busy_until = network_free_at = start + link::duration_of(bytes, collective_speed);
}

EMU_EXPORT int64_t emu_exchange_product_speed(int64_t speed) {
  Lock lock = lock_device();
  forget_link_times();
  network_free_at = {};
  return product_speed.exchange(speed);
}

EMU_EXPORT int64_t emu_exchange_collective_speed(int64_t speed) { return std::exchange(collective_speed, speed); }

}  // namespace emu::timing
