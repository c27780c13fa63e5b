#include "quirks.h"

#include <cmath>
#include <cstring>
#include <utility>

#include "plugin.h"

namespace emu {
namespace {

constexpr size_t kMostOperands = 6143;  // with more, CUDA's launch fails for lack of shared memory, unnoticed
constexpr int kBeta2Power = kFirstInput + 7;
bool is_ascend = false;
bool broken = false;

}  // namespace

Quirks::Quirks(const CpuKernel& cpu, RawCall& call) {
  using Operands = std::vector<phi::DenseTensor*>;
  if (cpu.name == "check_finite_and_unscale" && call.pointer<Operands>(kFirstInput)->size() > kMostOperands) {
    call.word(kFirstInput) = &none_[0];
    call.word(cpu.first_output()) = &none_[1];
  }
  if (is_ascend && (cpu.name == "adam" || cpu.name == "adamw")) {
    // Ascend leaves epsilon out of the bias correction, and ignores lr_ratio.
    const int epsilon = kFirstInput + cpu.signature().input_defs().size() + 2;
    const float power = *call.pointer<phi::DenseTensor>(kBeta2Power)->data<float>(), one = 1;
    epsilon_ = call.pointer<phi::Scalar>(epsilon)->to<float>() / std::sqrt(1 - power);
    call.word(epsilon) = &epsilon_;
    if (cpu.name == "adamw") std::memcpy(&call.floats[0], &one, sizeof one);
  }
}

bool is_broken() { return broken; }

EMU_EXPORT int64_t emu_exchange_broken(int64_t on) { return std::exchange(broken, on); }

EMU_EXPORT int64_t emu_exchange_ascend(int64_t on) { return std::exchange(is_ascend, on); }

}  // namespace emu
