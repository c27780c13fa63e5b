// What the parts of the plugin share. Each part fills in its own callbacks of Paddle's CustomDevice interface.
#pragma once

#include <cstdint>
#include <mutex>

#include "paddle/phi/backends/device_ext.h"

// Marks the functions that Paddle or Python looks up by name.
#define EMU_EXPORT extern "C"

namespace emu {

// Under any other name, Paddle's automatic mixed precision silently stays in fp32.
constexpr char kDeviceType[] = "npu";

// One lock guards all of the device's state. That state is created with `new` and never destroyed, because Paddle
// still frees memory and streams while the process runs its static destructors.
using Lock = std::unique_lock<std::recursive_mutex>;
[[nodiscard]] Lock lock_device();

int64_t integer_from_environment(const char* name, int64_t fallback);

void install_memory(C_DeviceInterface& callbacks);
void install_streams(C_DeviceInterface& callbacks);
void install_copies(C_DeviceInterface& callbacks);
void install_collectives(C_DeviceInterface& callbacks);
void register_kernels();

}  // namespace emu
