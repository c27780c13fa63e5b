// Streams and events.
#include "streams.h"

#include <algorithm>
#include <set>

#include "counters.h"
#include "quirks.h"
#include "timing.h"

struct C_Event_st {
  std::shared_ptr<emu::WorkQueue> queue;  // null before the event is recorded, and once the host has waited for it
  uint64_t position = 0;
  emu::link::Time time = {};
};

namespace emu {
namespace {

auto& streams = *new std::set<C_Stream>;
auto& events = *new std::set<C_Event>;
auto& devices_with_a_stream = *new std::set<int>;

C_Status create_stream(C_Device device, C_Stream* stream) {
  Lock lock = lock_device();
  const bool is_first = devices_with_a_stream.insert(device->id).second;  // Paddle makes the default stream first
  *stream = new C_Stream_st{std::make_shared<WorkQueue>(), !is_first};
  streams.insert(*stream);
  return C_SUCCESS;
}

C_Status destroy_stream(C_Device, C_Stream stream) {
  Lock lock = lock_device();
  finish_stream(stream);
  streams.erase(stream);
  delete stream;
  return C_SUCCESS;
}

C_Status query_stream(C_Device, C_Stream stream) {
  Lock lock = lock_device();
  const bool idle = stream->queue->has_reached(stream->queue->end()) && link::has_delivered(stream->busy_until);
  return idle ? C_SUCCESS : C_FAILED;
}

C_Status synchronize_stream(C_Device, C_Stream stream) {
  note_wait(stream);
  finish_stream(stream);
  return C_SUCCESS;
}

C_Status synchronize_device(C_Device) {
  note_wait(&streams);
  finish_all_streams();
  return C_SUCCESS;
}

C_Status record_event(C_Device, C_Stream stream, C_Event event) {
  Lock lock = lock_device();
  note_work();
  if (stream) *event = {stream->queue, stream->queue->end(), stream->busy_until};
  return C_SUCCESS;
}

C_Status query_event(C_Device, C_Event event) {
  Lock lock = lock_device();
  if (!event->queue) return C_SUCCESS;
  return event->queue->has_reached(event->position) && link::has_delivered(event->time) ? C_SUCCESS : C_FAILED;
}

// Paddle also calls this when it destroys an event, which is no new wait if the host has already waited for it.
C_Status synchronize_event(C_Device, C_Event event) {
  Lock lock = lock_device();
  if (!event->queue) return C_SUCCESS;
  if (is_broken()) return C_FAILED;
  note_wait(event);
  event->queue->run_until(event->position);
  const link::Time due = event->time;
  lock.unlock();  // other threads go on using the device
  link::wait_for(due);
  lock.lock();
  event->queue = nullptr;
  return C_SUCCESS;
}

// The wait is itself queued: the other stream catches up when this one gets that far.
C_Status stream_wait_event(C_Device, C_Stream stream, C_Event event) {
  Lock lock = lock_device();
  if (!stream || !event->queue || event->queue == stream->queue) return C_SUCCESS;
  if (link::is_limited()) {
    stream->busy_until = std::max(stream->busy_until, event->time);
  } else {
    stream->queue->push([recorded = *event] { recorded.queue->run_until(recorded.position); });
  }
  return C_SUCCESS;
}

}  // namespace

void WorkQueue::push(std::function<void()> work) { pending_.push_back(std::move(work)); }

void WorkQueue::run_until(uint64_t position) {
  while (done_ < position) {
    const auto work = std::move(pending_.front());
    pending_.pop_front();
    ++done_;
    work();
  }
}

void finish_stream(C_Stream stream) {
  Lock lock = lock_device();
  if (!stream) return;
  stream->queue->run_all();
  const link::Time due = stream->busy_until;
  lock.unlock();
  link::wait_for(due);
}

void enter_stream(C_Stream stream) {
  if (!timing::is_on()) finish_stream(stream);
}

void finish_all_streams() {
  Lock lock = lock_device();
  for (C_Stream stream : streams) finish_stream(stream);
}

EMU_EXPORT void emu_keep_busy(int64_t nanoseconds) {
  Lock lock = lock_device();
  const link::Time now = link::Time::clock::now();
  for (C_Stream stream : streams) {
    if (stream->is_side_stream) continue;
    stream->busy_until = std::max(now, stream->busy_until) + std::chrono::nanoseconds(nanoseconds);
  }
}

EMU_EXPORT double emu_seconds_until_idle() {
  Lock lock = lock_device();
  const link::Time now = link::Time::clock::now();
  link::Time idle = now;
  for (C_Stream stream : streams) idle = stream->is_side_stream ? idle : std::max(idle, stream->busy_until);
  return std::chrono::duration<double>(idle - now).count();
}

void forget_link_times() {
  Lock lock = lock_device();
  for (C_Stream stream : streams) stream->busy_until = {};
  for (C_Event event : events) event->time = {};
}

void install_streams(C_DeviceInterface& callbacks) {
  callbacks.create_stream = create_stream;
  callbacks.destroy_stream = destroy_stream;
  callbacks.query_stream = query_stream;
  callbacks.synchronize_stream = synchronize_stream;
  callbacks.synchronize_device = synchronize_device;
  callbacks.create_event = [](C_Device, C_Event* event) {
    Lock lock = lock_device();
    *event = new C_Event_st;
    events.insert(*event);
    return C_SUCCESS;
  };
  callbacks.destroy_event = [](C_Device, C_Event event) {
    Lock lock = lock_device();
    events.erase(event);
    delete event;
    return C_SUCCESS;
  };
  callbacks.record_event = record_event;
  callbacks.query_event = query_event;
  callbacks.synchronize_event = synchronize_event;
  callbacks.stream_wait_event = stream_wait_event;
}

}  // namespace emu
