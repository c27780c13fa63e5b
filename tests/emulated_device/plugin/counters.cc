#include "counters.h"

#include <algorithm>
#include <map>
#include <string>

#include "plugin.h"

namespace emu {
namespace {

auto& counters = *new std::map<std::string, int64_t>;
const void* last_wait_target = nullptr;  // null when the device has had work since the last wait
thread_local bool ignore_waits = false;

}  // namespace

void count(const char* name, int64_t amount) {
  Lock lock = lock_device();
  counters[name] += amount;
}

void count_maximum(const char* name, int64_t value) {
  Lock lock = lock_device();
  counters[name] = std::max(counters[name], value);
}

void note_wait(const void* target) {
  Lock lock = lock_device();
  if (ignore_waits || target == last_wait_target) return;
  count("host_waits");
  last_wait_target = target;
}

void note_work() {
  Lock lock = lock_device();
  last_wait_target = nullptr;
}

void note_download(bool blocking) {
  Lock lock = lock_device();
  if (!blocking) ignore_waits = false;
  if (blocking && !last_wait_target) count("host_waits");
}

bool is_inside_kernel() { return ignore_waits; }

RunningKernel::RunningKernel() : outer_ignores_waits_(ignore_waits) {
  count("kernels");
  note_work();
  ignore_waits = true;
}

RunningKernel::~RunningKernel() { ignore_waits = outer_ignores_waits_; }

EMU_EXPORT void emu_visit_counters(void (*visit)(const char* name, int64_t value)) {
  // `visit` takes Python's interpreter lock, which a thread that waits for the device lock may hold.
  Lock lock = lock_device();
  const auto snapshot = counters;
  lock.unlock();
  for (const auto& [name, value] : snapshot) visit(name.c_str(), value);
}

EMU_EXPORT void emu_reset_counters() {
  Lock lock = lock_device();
  counters.clear();
  last_wait_target = nullptr;
}

}  // namespace emu
