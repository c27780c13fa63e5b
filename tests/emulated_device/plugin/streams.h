// A stream is a queue of work that has been issued and has not run. No thread works it off: it runs only when
// something needs its result, which is the latest moment that a real device could choose. On a limited link,
// copies go to link.h instead, and the stream only remembers when its last one ends.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "link.h"
#include "plugin.h"

namespace emu {

// The caller holds the device lock.
class WorkQueue {
 public:
  void push(std::function<void()> work);
  void run_until(uint64_t position);
  void run_all() { run_until(end()); }

  // A position is the number of items pushed so far. An event remembers one.
  uint64_t end() const { return done_ + pending_.size(); }
  bool has_reached(uint64_t position) const { return done_ >= position; }

 private:
  std::deque<std::function<void()>> pending_;
  uint64_t done_ = 0;
};

// Runs what the stream holds, so that work which runs at once keeps its place in the order. Null is allowed.
void finish_stream(C_Stream stream);
void finish_all_streams();

// The same before the device's own work, which in timed mode need not wait.
void enter_stream(C_Stream stream);

// Whether lazy mode queues the copies and results of this stream.
bool holds_work_back(C_Stream stream);

// Frees every stream and event from the times that the link gave them.
void forget_link_times();

}  // namespace emu

struct C_Stream_st {
  std::shared_ptr<emu::WorkQueue> queue;  // shared with events, which can outlive the stream
  bool is_side_stream;                    // false for the stream that kernels use by default
  emu::link::Time busy_until = {};        // when its copies on the link end, and those that it waits for
};
