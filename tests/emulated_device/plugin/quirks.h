// What real devices' kernels do differently from the CPU's.
#pragma once

#include <vector>

#include "cpu_kernel.h"
#include "paddle/phi/common/scalar.h"
#include "thunks.h"

namespace emu {

// Changes a call's arguments, and has to last until the call has returned.
class Quirks {
 public:
  Quirks(const CpuKernel& cpu, RawCall& call);

 private:
  std::vector<phi::DenseTensor*> none_[2];
  phi::Scalar epsilon_;
};

// Whether the device has failed, so that asynchronous copies, waits for events and questions about memory do too.
bool is_broken();

}  // namespace emu
