#include "half_kernels.h"

#include <list>
#include <map>
#include <utility>
#include <stdexcept>
#include <vector>

#include "half_floats.h"
#include "paddle/phi/core/kernel_context.h"

namespace emu {
namespace {

using phi::DataType;
using phi::DenseTensor;
using OptionalTensor = paddle::optional<DenseTensor>;
using InputList = std::vector<const DenseTensor*>;
using OutputList = std::vector<DenseTensor*>;

HalfFormat format_of(DataType half) {
  return half == DataType::BFLOAT16 ? HalfFormat::kBfloat16 : HalfFormat::kFloat16;
}

// Some inputs have only a shape, and so has their copy.
DenseTensor widened(const DenseTensor& tensor) {
  DenseTensor wide = shaped_like(tensor, DataType::FLOAT32);
  if (tensor.initialized() && tensor.numel() > 0) {
    attach_scratch_memory(wide, tensor.place());
    widen(format_of(tensor.dtype()), tensor.data(), static_cast<float*>(wide.data()), tensor.numel());
  }
  return wide;
}

// One eager call, with an fp32 stand-in for each half-precision tensor.
class WidenedCall {
 public:
  WidenedCall(const CpuKernel& fp32, DataType half, RawCall& call)
      : fp32_(fp32), half_(half), call_(call), context_(*call.pointer<phi::DeviceContext>(0)) {}

  void run() {
    if (fp32_.name == "adam" || fp32_.name == "adamw") update_master_weight_instead();
    replace_inputs();
    replace_outputs();
    call_.forward_to(fp32_.function());
    round_results();
  }

 private:
  struct Result {
    DenseTensor* half;
    DenseTensor* wide;
  };

  // The CPU's Adam ignores the master weight. So pass that as the parameter, and round it into the real one.
  void update_master_weight_instead() {
    const int parameter = kFirstInput, master = kFirstInput + 8;
    const int parameter_out = fp32_.first_output(), master_out = parameter_out + 6;
    OptionalTensor& master_weight = *call_.pointer<OptionalTensor>(master);
    if (!master_weight) return;
    results_.push_back({call_.pointer<DenseTensor>(parameter_out), call_.pointer<DenseTensor>(master_out)});
    call_.word(parameter) = master_weight.get_ptr();
    call_.word(master) = &optionals_.emplace_back();
    call_.word(parameter_out) = call_.word(master_out);
    call_.word(master_out) = nullptr;
  }

  void replace_inputs() {
    int index = kFirstInput;
    for (const auto& input : fp32_.signature().input_defs()) {
      void*& argument = call_.word(index++);
      if (input.type_index == typeid(DenseTensor)) {
        argument = const_cast<DenseTensor*>(input_stand_in(static_cast<DenseTensor*>(argument)));
      } else if (input.type_index == typeid(OptionalTensor)) {
        const auto& optional = *static_cast<OptionalTensor*>(argument);
        if (optional) argument = &optionals_.emplace_back(*input_stand_in(optional.get_ptr()));
      } else if (input.type_index == typeid(InputList)) {
        InputList& list = lists_.emplace_back(*static_cast<InputList*>(argument));
        for (auto& tensor : list) tensor = input_stand_in(tensor);
        argument = &list;
      }
    }
  }

  void replace_outputs() {
    int index = fp32_.first_output();
    for (const auto& output : fp32_.signature().output_defs()) {
      void*& argument = call_.word(index++);
      if (output.type_index == typeid(DenseTensor*)) {
        argument = output_stand_in(static_cast<DenseTensor*>(argument));
      } else if (output.type_index == typeid(OutputList)) {
        // Kernels take this list by value, so it is the call's own copy.
        for (auto& tensor : *static_cast<OutputList*>(argument)) tensor = output_stand_in(tensor);
      }
    }
  }

  const DenseTensor* input_stand_in(const DenseTensor* tensor) {
    if (!tensor || tensor->dtype() != half_) return tensor;
    DenseTensor* wide = &stand_ins_.emplace_back(widened(*tensor));
    if (tensor->initialized()) inputs_by_address_[tensor->data()] = wide;
    return wide;
  }

  DenseTensor* output_stand_in(DenseTensor* tensor) {
    if (!tensor || tensor->dtype() != half_) return tensor;
    // An operation in place must stay in place: its kernel may write only a part of the output.
    DenseTensor* wide = tensor->initialized() ? inputs_by_address_[tensor->data()] : nullptr;
    if (!wide) {
      wide = &stand_ins_.emplace_back(shaped_like(*tensor, DataType::FLOAT32));
      if (wide->numel() > 0) attach_scratch_memory(*wide, context_.GetPlace());
    }
    results_.push_back({tensor, wide});
    return wide;
  }

  void round_results() {
    for (const auto& [half, wide] : results_) {
      if (!wide->initialized()) continue;
      half->Resize(wide->dims());
      narrow(format_of(half_), static_cast<float*>(wide->data()), context_.Alloc(half, half_), wide->numel());
    }
  }

  const CpuKernel& fp32_;
  const DataType half_;
  RawCall& call_;
  const phi::DeviceContext& context_;

  // These own the replaced arguments. A std::list keeps its elements at their addresses.
  std::list<DenseTensor> stand_ins_;
  std::list<OptionalTensor> optionals_;
  std::list<InputList> lists_;

  std::map<const void*, DenseTensor*> inputs_by_address_;
  std::vector<Result> results_;
};

}  // namespace

void run_in_half(const CpuKernel& fp32, DataType half, RawCall& call) { WidenedCall(fp32, half, call).run(); }

// Swaps each half-precision operand for its fp32 copy during the call. That is right only for a kernel that works in
// place.
void run_in_half(const CpuKernel& fp32, DataType half, phi::KernelContext* context) {
  if (fp32.name != "check_finite_and_unscale") {
    throw std::runtime_error("emulated device: " + fp32.name + " has no half precision in static or legacy calls");
  }
  std::map<DenseTensor*, DenseTensor> originals;
  const auto widen = [&](const phi::TensorBase* base) {
    if (!base || !DenseTensor::classof(base) || base->dtype() != half || !base->initialized()) return;
    auto* tensor = const_cast<DenseTensor*>(static_cast<const DenseTensor*>(base));
    originals[tensor] = *tensor;
    *tensor = widened(*tensor);
  };
  for (size_t i = 0; i < context->InputsSize(); ++i) widen(context->MutableInputAt(i));
  // An output is another object than its input, over the same memory. Only outputs are rounded back.
  const std::map<DenseTensor*, DenseTensor> inputs = std::exchange(originals, {});
  for (size_t i = 0; i < context->OutputsSize(); ++i) widen(context->MutableOutputAt(i));
  fp32.kernel(context);
  for (auto& [tensor, original] : originals) {
    narrow(format_of(half), static_cast<float*>(tensor->data()), original.data(), original.numel());
    *tensor = original;
  }
  for (auto& [tensor, original] : inputs) *tensor = original;
}

}  // namespace emu
