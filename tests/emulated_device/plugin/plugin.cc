// The entry point that Paddle calls when it loads the library, and the list of devices.
#include "plugin.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace emu {

Lock lock_device() {
  static auto& mutex = *new std::recursive_mutex;
  return Lock(mutex);
}

int64_t integer_from_environment(const char* name, int64_t fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoll(value) : fallback;
}

namespace {

const size_t device_count = integer_from_environment("EMU_COUNT", 1);
thread_local int selected_device = -1;  // until the thread selects one, it works on the first

void install_devices(C_DeviceInterface& callbacks) {
  callbacks.set_device = [](C_Device device) {
    selected_device = device->id;
    return C_SUCCESS;
  };
  callbacks.get_device = [](C_Device device) {
    device->id = std::max(selected_device, 0);
    return C_SUCCESS;
  };
  callbacks.get_device_count = [](size_t* count) {
    *count = device_count;
    return C_SUCCESS;
  };
  callbacks.get_device_list = [](size_t* ids) {
    std::iota(ids, ids + device_count, 0);
    return C_SUCCESS;
  };
  callbacks.is_float16_supported = callbacks.is_bfloat16_supported = [](C_Device, bool* supported) {
    *supported = true;
    return C_SUCCESS;
  };
}

}  // namespace

EMU_EXPORT int emu_selected_device() { return selected_device; }

}  // namespace emu

EMU_EXPORT void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(emu::kDeviceType);
  params->sub_device_type = const_cast<char*>("emulated");

  C_DeviceInterface& callbacks = *params->interface;
  callbacks = {};
  callbacks.size = sizeof callbacks;
  emu::install_devices(callbacks);
  emu::install_memory(callbacks);
  emu::install_streams(callbacks);
  emu::install_copies(callbacks);
  emu::install_collectives(callbacks);
  emu::register_kernels();
}
