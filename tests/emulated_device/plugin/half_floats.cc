// Every half-precision kernel converts all of its operands, so these loops are vectorised: bf16 by the compiler,
// fp16 with the F16C instructions.
#include "half_floats.h"

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace emu {
namespace {

constexpr size_t kLanes = 8;
constexpr uint16_t kBfloat16Nan = 0x7FFF;

// A bf16 is the upper half of an fp32.
void widen_bfloat16(const uint16_t* halves, float* floats, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const uint32_t bits = uint32_t{halves[i]} << 16;
    std::memcpy(&floats[i], &bits, sizeof bits);
  }
}

void narrow_bfloat16(const float* floats, uint16_t* halves, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, &floats[i], sizeof bits);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;  // rounding would carry a NaN into the sign
    const uint32_t is_odd = (bits >> 16) & 1;
    halves[i] = is_nan ? kBfloat16Nan : (bits + 0x7FFF + is_odd) >> 16;
  }
}

__attribute__((target("f16c"))) void widen_float16(const uint16_t* halves, float* floats, size_t count) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    _mm256_storeu_ps(floats + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + i))));
  }
  for (; i < count; ++i) floats[i] = _cvtsh_ss(halves[i]);
}

__attribute__((target("f16c"))) void narrow_float16(const float* floats, uint16_t* halves, size_t count) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const __m128i rounded = _mm256_cvtps_ph(_mm256_loadu_ps(floats + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(halves + i), rounded);
  }
  for (; i < count; ++i) halves[i] = _cvtss_sh(floats[i], _MM_FROUND_TO_NEAREST_INT);
}

}  // namespace

void widen(HalfFormat format, const void* halves, float* floats, size_t count) {
  const auto convert = format == HalfFormat::kBfloat16 ? widen_bfloat16 : widen_float16;
  convert(static_cast<const uint16_t*>(halves), floats, count);
}

void narrow(HalfFormat format, const float* floats, void* halves, size_t count) {
  const auto convert = format == HalfFormat::kBfloat16 ? narrow_bfloat16 : narrow_float16;
  convert(floats, static_cast<uint16_t*>(halves), count);
}

}  // namespace emu
