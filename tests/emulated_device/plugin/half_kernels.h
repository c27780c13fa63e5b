// Half-precision kernels made from fp32 ones: widen the operands, run the fp32 kernel, round the results.
#pragma once

#include "cpu_kernel.h"
#include "thunks.h"

namespace emu {

// `half` is FLOAT16 or BFLOAT16. Operands of other types reach the kernel as they are.
void run_in_half(const CpuKernel& fp32, phi::DataType half, RawCall& call);

// The same for static programs and `_legacy_C_ops`.
void run_in_half(const CpuKernel& fp32, phi::DataType half, phi::KernelContext* context);

}  // namespace emu
