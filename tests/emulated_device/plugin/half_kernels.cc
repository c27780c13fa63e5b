#include "half_kernels.h"

#include <list>
#include <map>
#include <optional>
#include <utility>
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

// The CPU's Adam and SGD ignore the master weight. So it is passed as the parameter, and rounded into the real one.
// The parameter is their first input and output, and this gives the master weight's positions.
struct MasterWeight {
  int input;
  int output;
};

std::optional<MasterWeight> ignored_master_weight(const CpuKernel& fp32) {
  if (fp32.name == "adam" || fp32.name == "adamw") return MasterWeight{8, 6};
  if (fp32.name == "sgd") return MasterWeight{3, 1};
  return std::nullopt;
}

// The fp32 stand-ins for the half-precision tensors of one call. Other tensors stand for themselves.
class StandIns {
 public:
  StandIns(DataType half, const phi::DeviceContext& device) : half_(half), device_(device) {}

  const DenseTensor* input(const DenseTensor* tensor) {
    if (!tensor || tensor->dtype() != half_) return tensor;
    DenseTensor* wide = &tensors_.emplace_back(widened(*tensor));
    if (tensor->initialized()) inputs_by_address_[tensor->data()] = wide;
    return wide;
  }

  DenseTensor* output(DenseTensor* tensor) {
    if (!tensor || tensor->dtype() != half_) return tensor;
    // An operation in place must stay in place: its kernel may write only a part of the output.
    DenseTensor* wide = tensor->initialized() ? inputs_by_address_[tensor->data()] : nullptr;
    if (!wide || wide->numel() != tensor->numel()) {
      wide = &tensors_.emplace_back(shaped_like(*tensor, DataType::FLOAT32));
      if (wide->numel() > 0) attach_scratch_memory(*wide, device_.GetPlace());
    } else if (wide->dims() != tensor->dims()) {
      wide = &tensors_.emplace_back(*wide);
      wide->Resize(tensor->dims());
    }
    add_result(tensor, wide);
    return wide;
  }

  void add_result(DenseTensor* half, const DenseTensor* wide) { results_.push_back({half, wide}); }

  void round_results() {
    for (const auto& [half, wide] : results_) {
      if (!wide->initialized()) continue;
      half->Resize(wide->dims());
      narrow(format_of(half_), static_cast<const float*>(wide->data()), device_.Alloc(half, half_), wide->numel());
    }
  }

 private:
  struct Result {
    DenseTensor* half;
    const DenseTensor* wide;
  };

  const DataType half_;
  const phi::DeviceContext& device_;
  std::list<DenseTensor> tensors_;  // a std::list keeps its elements at their addresses
  std::map<const void*, DenseTensor*> inputs_by_address_;
  std::vector<Result> results_;
};

// One eager call, whose arguments are replaced where they lie.
class WidenedCall {
 public:
  WidenedCall(const CpuKernel& fp32, DataType half, RawCall& call)
      : fp32_(fp32), call_(call), stand_ins_(half, *call.pointer<phi::DeviceContext>(0)) {}

  void run() {
    if (const auto master = ignored_master_weight(fp32_)) update_instead(*master);
    replace_inputs();
    replace_outputs();
    call_.forward_to(fp32_.function());
    stand_ins_.round_results();
  }

 private:
  void update_instead(MasterWeight position) {
    const int parameter = kFirstInput, master = parameter + position.input;
    const int parameter_out = fp32_.first_output(), master_out = parameter_out + position.output;
    OptionalTensor& master_weight = *call_.pointer<OptionalTensor>(master);
    if (!master_weight) return;
    stand_ins_.add_result(call_.pointer<DenseTensor>(parameter_out), call_.pointer<DenseTensor>(master_out));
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
        argument = const_cast<DenseTensor*>(stand_ins_.input(static_cast<DenseTensor*>(argument)));
      } else if (input.type_index == typeid(OptionalTensor)) {
        const auto& optional = *static_cast<OptionalTensor*>(argument);
        if (optional) argument = &optionals_.emplace_back(*stand_ins_.input(optional.get_ptr()));
      } else if (input.type_index == typeid(InputList)) {
        InputList& list = lists_.emplace_back(*static_cast<InputList*>(argument));
        for (auto& tensor : list) tensor = stand_ins_.input(tensor);
        argument = &list;
      }
    }
  }

  void replace_outputs() {
    int index = fp32_.first_output();
    for (const auto& output : fp32_.signature().output_defs()) {
      void*& argument = call_.word(index++);
      if (output.type_index == typeid(DenseTensor*)) {
        argument = stand_ins_.output(static_cast<DenseTensor*>(argument));
      } else if (output.type_index == typeid(OutputList)) {
        // Kernels take this list by value, so it is the call's own copy.
        for (auto& tensor : *static_cast<OutputList*>(argument)) tensor = stand_ins_.output(tensor);
      }
    }
  }

  const CpuKernel& fp32_;
  RawCall& call_;
  StandIns stand_ins_;

  // These own the replaced arguments.
  std::list<OptionalTensor> optionals_;
  std::list<InputList> lists_;
};

// One call through a KernelContext. The executor reuses its context at each step, so the stand-ins go into a copy.
class WidenedContext {
 public:
  WidenedContext(const CpuKernel& fp32, DataType half, phi::KernelContext& context)
      : fp32_(fp32), context_(context), stand_ins_(half, context.GetDeviceContext<phi::DeviceContext>()) {
    for (size_t i = 0; i < context.InputsSize(); ++i) inputs_.push_back(context.MutableInputAt(i));
    for (size_t i = 0; i < context.OutputsSize(); ++i) outputs_.push_back(context.MutableOutputAt(i));
  }

  void run() {
    if (const auto master = ignored_master_weight(fp32_)) update_instead(*master);
    phi::KernelContext wide = context_;
    wide.ClearInputOutput();
    add_inputs(wide);
    add_outputs(wide);
    fp32_.kernel(&wide);
    stand_ins_.round_results();
  }

 private:
  void update_instead(MasterWeight master) {
    if (!inputs_[master.input]) return;
    stand_ins_.add_result(static_cast<DenseTensor*>(outputs_[0]), static_cast<DenseTensor*>(outputs_[master.output]));
    inputs_[0] = std::exchange(inputs_[master.input], nullptr);
    outputs_[0] = std::exchange(outputs_[master.output], nullptr);
  }

  void add_inputs(phi::KernelContext& wide) {
    for (const phi::TensorBase* tensor : inputs_) {
      if (tensor && DenseTensor::classof(tensor)) tensor = stand_ins_.input(static_cast<const DenseTensor*>(tensor));
      wide.EmplaceBackInputWithoutSetRange(tensor);
    }
    for (size_t i = 0; i < fp32_.signature().input_defs().size(); ++i) {
      wide.AssignInputRange(std::pair(context_.InputRangeAt(i)), i);
    }
  }

  void add_outputs(phi::KernelContext& wide) {
    for (phi::TensorBase* tensor : outputs_) {
      if (tensor && DenseTensor::classof(tensor)) tensor = stand_ins_.output(static_cast<DenseTensor*>(tensor));
      wide.EmplaceBackOutputWithoutSetRange(tensor);
    }
    for (size_t i = 0; i < fp32_.signature().output_defs().size(); ++i) {
      wide.AssignOutputRange(std::pair(context_.OutputRangeAt(i)), i);
    }
  }

  const CpuKernel& fp32_;
  const phi::KernelContext& context_;
  StandIns stand_ins_;
  std::vector<const phi::TensorBase*> inputs_;
  std::vector<phi::TensorBase*> outputs_;
};

}  // namespace

void run_in_half(const CpuKernel& fp32, DataType half, RawCall& call) { WidenedCall(fp32, half, call).run(); }

void run_in_half(const CpuKernel& fp32, DataType half, phi::KernelContext* context) {
  WidenedContext(fp32, half, *context).run();
}

}  // namespace emu
