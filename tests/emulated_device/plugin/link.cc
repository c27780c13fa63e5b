#include "link.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <thread>
#include <utility>

#include "counters.h"
#include "guard.h"
#include "plugin.h"
#include "streams.h"
#include "timing.h"

namespace emu::link {
namespace {

using Clock = std::chrono::steady_clock;

// Large enough that the thread seldom wakes, and small enough that the last piece is hardly late.
constexpr size_t kPieceBytes = size_t{1} << 20;

struct Piece {
  char* target;
  const char* source;
  size_t size;
};

// Under the device lock.
int64_t bytes_per_second = integer_from_environment("EMU_LINK", 0);
Time direction_free_at[2];

// Under `mutex`.
auto& mutex = *new std::mutex;
auto& sent = *new std::condition_variable;
auto& delivered = *new std::condition_variable;
auto& pieces = *new std::multimap<Time, Piece>;  // those that are due together keep their order
bool hurrying = false;

bool none_left_by(Time time) { return pieces.empty() || pieces.begin()->first > time; }

void deliver_forever() {
  std::unique_lock lock(mutex);
  while (true) {
    sent.wait(lock, [] { return !pieces.empty(); });
    const auto first = pieces.begin();
    const auto [due, piece] = *first;
    if (!hurrying && Clock::now() < due) {
      sent.wait_until(lock, due);
      continue;
    }
    lock.unlock();
    guard::move_bytes(piece.target, piece.source, piece.size);
    lock.lock();
    pieces.erase(first);
    delivered.notify_all();
  }
}

void deliver_all_now() {
  std::unique_lock lock(mutex);
  hurrying = true;
  sent.notify_one();
  delivered.wait(lock, [] { return pieces.empty(); });
  hurrying = false;
}

}  // namespace

bool is_limited() { return bytes_per_second > 0 || timing::is_on(); }

Clock::duration duration_of(size_t amount, int64_t per_second) {
  return std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(per_second ? 1.0 * amount / per_second : 0));
}

Time send(bool to_host, void* target, const void* source, size_t size, Time after) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(deliver_forever).detach(); });

  const std::lock_guard lock(mutex);
  const Time start = std::max({Clock::now(), after, direction_free_at[to_host]});
  if (timing::is_on()) guard::move_bytes(target, source, size);
  for (size_t offset = 0; offset < size && !timing::is_on(); offset += kPieceBytes) {
    const size_t length = std::min(kPieceBytes, size - offset);
    const Piece piece{static_cast<char*>(target) + offset, static_cast<const char*>(source) + offset, length};
    const auto added = pieces.emplace(start + duration_of(offset + length, bytes_per_second), piece);
    if (added == pieces.begin()) sent.notify_one();
  }
  return direction_free_at[to_host] = start + duration_of(size, bytes_per_second);
}

bool has_delivered(Time time) {
  if (timing::is_on()) return Clock::now() >= time;
  const std::lock_guard lock(mutex);
  return none_left_by(time);
}

void wait_for(Time time) {
  if (timing::is_on() && !is_inside_kernel()) std::this_thread::sleep_until(time);
  std::unique_lock lock(mutex);
  delivered.wait(lock, [time] { return none_left_by(time); });
}

// No copy outlives the speed that it was sent at, and no time that was booked for one.
EMU_EXPORT int64_t emu_exchange_link_speed(int64_t speed) {
  Lock lock = lock_device();
  deliver_all_now();
  finish_all_streams();
  forget_link_times();
  direction_free_at[0] = direction_free_at[1] = {};
  return std::exchange(bytes_per_second, speed);
}

}  // namespace emu::link
