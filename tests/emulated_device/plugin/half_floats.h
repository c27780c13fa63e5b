// Conversion of arrays between fp32 and the two half-precision formats. Rounding is to nearest, ties to even.
#pragma once

#include <cstddef>

namespace emu {

enum class HalfFormat { kFloat16, kBfloat16 };

void widen(HalfFormat format, const void* halves, float* floats, size_t count);
void narrow(HalfFormat format, const float* floats, void* halves, size_t count);

}  // namespace emu
