// What the kernel wrappers need to know about one of Paddle's CPU kernels.
#pragma once

#include <cstdlib>
#include <memory>
#include <string>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_factory.h"

namespace emu {

// In an eager call the arguments come in this order: the device context, inputs, attributes, outputs.
constexpr int kFirstInput = 1;

struct CpuKernel {
  std::string name;
  phi::Kernel kernel;

  void* function() const { return kernel.GetVariadicKernelFn<void*>(); }
  const phi::KernelArgsDef& signature() const { return kernel.args_def(); }

  int count_attributes(phi::AttributeType type) const {
    int count = 0;
    for (const auto& attribute : signature().attribute_defs()) count += attribute.type_index == type;
    return count;
  }

  int float_attributes() const {
    return count_attributes(phi::AttributeType::FLOAT32) + count_attributes(phi::AttributeType::FLOAT64);
  }

  // An index for RawCall::word, which leaves the floats out.
  int first_output() const {
    return kFirstInput + signature().input_defs().size() + signature().attribute_defs().size() - float_attributes();
  }
};

// Gives a tensor zeroed memory that a kernel takes for the device's, but that counts towards no limit or peak.
inline void attach_scratch_memory(phi::DenseTensor& tensor, const phi::Place& place) {
  const size_t size = tensor.numel() * phi::SizeOf(tensor.dtype());
  const auto release = [](phi::Allocation* allocation) { std::free(allocation->ptr()); };
  tensor.ResetHolder(std::make_shared<phi::Allocation>(std::calloc(size, 1), size, release, place));
}

// A dense tensor of the same shape, with no memory.
inline phi::DenseTensor shaped_like(const phi::DenseTensor& model, phi::DataType dtype) {
  const phi::DenseTensorMeta meta(dtype, model.dims(), model.layout());
  phi::DenseTensor tensor;
  tensor.set_meta(meta);
  return tensor;
}

}  // namespace emu
