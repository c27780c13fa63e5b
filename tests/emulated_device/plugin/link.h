// A full-duplex link of limited speed. A copy gets its place in time when it is issued, and one thread sleeps until
// each piece is due and then moves it. Whatever follows a copy is due later, so the order of time is the order of
// streams and events too. That thread never takes the device lock, so a caller may hold it while it waits.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace emu::link {

using Time = std::chrono::steady_clock::time_point;

bool is_limited();

// A speed of 0 is no limit.
Time::duration duration_of(size_t amount, int64_t per_second);

// Starts a copy once `after` has passed and its direction is free, and returns the time at which it ends.
Time send(bool to_host, void* target, const void* source, size_t size, Time after);

// Both are about every piece that is due by `time`.
bool has_delivered(Time time);
void wait_for(Time time);

}  // namespace emu::link
