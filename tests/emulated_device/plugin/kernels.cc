// Registers each of Paddle's CPU kernels for the device. They work there because device memory is host memory.
// A wrapper round each one counts it, and first runs the copies that its stream holds back.
#include <dlfcn.h>

#include <optional>
#include <vector>

#include "cpu_kernel.h"
#include "half_kernels.h"
#include "launch.h"
#include "paddle/phi/core/kernel_context.h"
#include "quirks.h"
#include "thunks.h"
#include "timing.h"

namespace emu {
namespace {

using phi::Backend;
using phi::DataType;
using phi::DenseTensor;
using SharedKernel = std::shared_ptr<const CpuKernel>;
using Half = std::optional<DataType>;  // the type that an fp32 kernel is adapted to, if any

// On a device named npu, Paddle frees the factor that multiply_grad does not need. The CPU kernel reads it anyway.
void replace_freed_factors(RawCall& call, const phi::Place& place, DenseTensor (&zeros)[2]) {
  for (int i = 0; i < 2; ++i) {
    const DenseTensor& factor = *call.pointer<DenseTensor>(kFirstInput + i);
    if (factor.initialized() || factor.numel() <= 0) continue;
    zeros[i] = shaped_like(factor, factor.dtype());
    attach_scratch_memory(zeros[i], place);
    call.word(kFirstInput + i) = &zeros[i];
  }
}

// The elements of weights, which are the operands with two dimensions, that a call multiplies with.
int64_t weight_products(const CpuKernel& cpu, RawCall& call) {
  const bool is_gradient = cpu.name == "matmul_grad";
  if (!is_gradient && cpu.name != "matmul") return 0;
  const DenseTensor& weight = *call.pointer<DenseTensor>(kFirstInput + 1);
  const int results = is_gradient ? !!call.word(cpu.first_output()) + !!call.word(cpu.first_output() + 1) : 1;
  return weight.dims().size() == 2 ? results * weight.numel() : 0;
}

// Eager mode calls a kernel through a function pointer with the kernel's own signature.
void* eager_entry(SharedKernel cpu, Half half) {
  return make_thunk([cpu, half](RawCall& call) {
    const auto& context = *call.pointer<phi::CustomContext>(0);
    const Launch launch(context);
    if (timing::is_on()) timing::book_products(launch.stream, weight_products(*cpu, call));
    const Quirks quirks(*cpu, call);
    DenseTensor zeros[2];
    if (cpu->name == "multiply_grad") replace_freed_factors(call, context.GetPlace(), zeros);
    half ? run_in_half(*cpu, *half, call) : call.forward_to(cpu->function());
  });
}

// The CPU's update_loss_scaling refuses an overflow flag on a device. This gives it the same byte as a host tensor.
phi::KernelContext with_flag_on_host(phi::KernelContext context, DenseTensor& host_flag) {
  const int index = context.InputRangeAt(1).first;
  const DenseTensor& flag = context.InputAt<DenseTensor>(index);
  host_flag = shaped_like(flag, DataType::BOOL);
  attach_scratch_memory(host_flag, phi::CPUPlace());
  *static_cast<bool*>(host_flag.data()) = *static_cast<const bool*>(flag.data());
  context.UpdataInput(index, &host_flag);
  return context;
}

// Static programs and `_legacy_C_ops` pass the arguments in a KernelContext.
phi::KernelFn context_entry(SharedKernel cpu, Half half) {
  return [cpu, half](phi::KernelContext* context) {
    const Launch launch(context->GetDeviceContext<phi::CustomContext>());
    DenseTensor host_flag;
    std::optional<phi::KernelContext> changed;
    if (cpu->name == "update_loss_scaling") context = &changed.emplace(with_flag_on_host(*context, host_flag));
    half ? run_in_half(*cpu, *half, context) : cpu->kernel(context);
  };
}

// A thunk cannot pass on more floats than it has registers for, nor a Place, which may fill several words.
bool can_wrap(const CpuKernel& cpu) {
  return cpu.function() && cpu.float_attributes() <= RawCall::kMaxFloats &&
         cpu.count_attributes(phi::AttributeType::PLACE) == 0;
}

phi::Kernel wrap(SharedKernel cpu, DataType dtype, Half half) {
  // Under mixed precision this kernel is chosen by its fp32 loss gradient, yet can be given a bf16 softmax.
  const bool mixes_types = cpu->name == "cross_entropy_with_softmax_grad" && dtype == DataType::FLOAT32;
  if (mixes_types) half = DataType::BFLOAT16;
  phi::Kernel kernel(context_entry(cpu, half), eager_entry(cpu, half));
  *kernel.mutable_args_def() = cpu->signature();
  kernel.get_kerneltype_forvar_fn_ = cpu->kernel.get_kerneltype_forvar_fn_;
  return kernel;
}

// Paddle moves and casts each operand to what the signature declares, so that must name the device.
phi::Kernel device_kernel(SharedKernel cpu, Backend device, DataType dtype, Half half) {
  phi::Kernel kernel = can_wrap(*cpu) ? wrap(cpu, dtype, half) : cpu->kernel;
  const auto retarget = [&](auto& operands) {
    for (phi::TensorArgDef& operand : operands) {
      if (operand.backend == Backend::CPU) operand.backend = device;
      if (half && operand.dtype == DataType::FLOAT32) operand.dtype = *half;
    }
  };
  retarget(kernel.mutable_args_def()->input_defs());
  retarget(kernel.mutable_args_def()->output_defs());
  return kernel;
}

// The CPU's own bf16 SGD takes neither an fp32 learning rate nor a master weight.
bool is_usable(const std::string& name, DataType dtype) { return name != "sgd" || dtype != DataType::BFLOAT16; }

void register_operator(const std::string& name, phi::KernelKeyMap& kernels, Backend device) {
  std::vector<std::pair<phi::KernelKey, phi::Kernel>> added;
  for (const auto& [key, kernel] : kernels) {
    if (key.backend() != Backend::CPU || !is_usable(name, key.dtype())) continue;
    const auto cpu = std::make_shared<const CpuKernel>(CpuKernel{name, kernel});
    const auto add = [&, layout = key.layout()](DataType dtype, Half half) {
      added.emplace_back(phi::KernelKey(device, layout, dtype), device_kernel(cpu, device, dtype, half));
    };
    add(key.dtype(), std::nullopt);

    // The outputs of coalesce_tensor are views of one buffer, which fp32 stand-ins would not preserve.
    if (key.dtype() != DataType::FLOAT32 || !can_wrap(*cpu) || name == "coalesce_tensor") continue;
    for (DataType half : {DataType::BFLOAT16, DataType::FLOAT16}) {
      if (!kernels.count(phi::KernelKey(Backend::CPU, key.layout(), half)) || !is_usable(name, half)) add(half, half);
    }
  }
  kernels.insert(added.begin(), added.end());
}

// At exit Paddle closes the plugin before it destroys the programs of `to_static`, which hold copies of the wrappers.
void keep_library_loaded() {
  Dl_info library;
  dladdr(reinterpret_cast<void*>(&keep_library_loaded), &library);
  dlopen(library.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace

void register_kernels() {
  keep_library_loaded();
  // Custom devices are numbered after the built-in backends.
  const size_t type_id = phi::CustomRegisteredDeviceMap::Instance().GetOrRegisterGlobalDeviceTypeId(kDeviceType);
  const auto device = static_cast<Backend>(static_cast<size_t>(Backend::NUM_BACKENDS) + type_id);
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) register_operator(name, kernels, device);
}

}  // namespace emu
