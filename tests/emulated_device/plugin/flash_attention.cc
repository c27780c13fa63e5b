// The custom operator that PaddleNLP calls for `use_flash_attention` on a device named npu.
// Its tensors are [rows, tokens, heads, width]. On the device it allocates only its results.
#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "attention.h"
#include "half_floats.h"
#include "launch.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/backends/context_pool.h"

namespace emu {
namespace {

using paddle::Tensor;
using paddle::experimental::empty;
using phi::DataType;
using Optional = paddle::optional<Tensor>;

HalfFormat format_of(const Tensor& tensor) {
  PD_CHECK(tensor.dtype() == DataType::BFLOAT16 || tensor.dtype() == DataType::FLOAT16,
           "flash_attention_npu takes fp32, bf16 or fp16.");
  return tensor.dtype() == DataType::BFLOAT16 ? HalfFormat::kBfloat16 : HalfFormat::kFloat16;
}

void read(const Tensor& tensor, int64_t start, int64_t count, float* floats) {
  if (tensor.dtype() == DataType::FLOAT32) {
    std::copy_n(static_cast<const float*>(tensor.data()) + start, count, floats);
  } else {
    widen(format_of(tensor), static_cast<const uint16_t*>(tensor.data()) + start, floats, count);
  }
}

// A tensor's values in fp32, outside the device's memory. They start as zeros.
class Floats {
 public:
  explicit Floats(const Tensor& model) : shape(model.shape()), values(model.numel()) {}

  static Floats of(const Tensor& tensor) {
    Floats floats(tensor);
    read(tensor, 0, tensor.numel(), floats.values.data());
    return floats;
  }

  void write(Tensor& tensor) const {
    if (tensor.dtype() == DataType::FLOAT32) {
      std::copy(values.begin(), values.end(), static_cast<float*>(tensor.data()));
    } else {
      narrow(format_of(tensor), values.data(), tensor.data(), values.size());
    }
  }

  // Several of the query's `heads` may share one of this tensor's.
  attention::Rows rows(int row, int head, int heads) {
    const int64_t stride = shape[2] * shape[3];
    return {values.data() + row * shape[1] * stride + head / (heads / shape[2]) * shape[3], static_cast<int>(stride)};
  }

  std::vector<int64_t> shape;
  std::vector<float> values;
};

// A mask is [rows or 1, heads or 1, queries or 1, keys]. It is added to the scores, or else true hides a key.
void add_mask(const Tensor& mask, int row, int head, int query, float* scores, int count) {
  const auto shape = mask.shape();
  const int64_t start = ((row % shape[0] * shape[1] + head % shape[1]) * shape[2] + query % shape[2]) * shape[3];
  if (mask.dtype() == DataType::BOOL) {
    const bool* is_hidden = static_cast<const bool*>(mask.data()) + start;
    for (int key = 0; key < count; ++key) scores[key] = is_hidden[key] ? -INFINITY : scores[key];
  } else {
    std::vector<float> added(count);
    read(mask, start, count, added.data());
    for (int key = 0; key < count; ++key) scores[key] += added[key];
  }
}

// The operands of one call, which both passes share.
struct Operands {
  Floats query, key, value, output, log_sums;
  const Optional& mask;
  bool is_causal;

  template <class Visit>
  void for_each_head(Visit visit) {
    const int queries = query.shape[1], heads = query.shape[2];
    for (int row = 0; row < query.shape[0]; ++row) {
      for (int number = 0; number < heads; ++number) {
        const auto part = [=](Floats& all) { return all.rows(row, number, heads); };
        attention::Head head{queries, int(key.shape[1]), int(key.shape[3]), int(value.shape[3]), is_causal,
                             part(query), part(key), part(value), part(output),
                             log_sums.values.data() + (int64_t{row} * heads + number) * queries};
        if (mask) head.add_mask = [&](auto... arguments) { add_mask(*mask, row, number, arguments...); };
        visit(head, part);
      }
    }
  }
};

// PaddleNLP also calls the operator for a model on the CPU, once the plugin is loaded.
std::optional<Launch> launch_on(const phi::Place& place) {
  if (place.GetType() != phi::AllocationType::CUSTOM) return std::nullopt;
  const auto* context = static_cast<phi::CustomContext*>(phi::DeviceContextPool::Instance().Get(place));
  return std::optional<Launch>(std::in_place, *context);
}

void check_shapes(const Tensor& query, const Tensor& key, const Tensor& value, const Optional& mask) {
  const auto q = query.shape(), k = key.shape(), v = value.shape();
  PD_CHECK(q.size() == 4 && k.size() == 4 && v.size() == 4 && query.numel() && key.numel() && q[0] == k[0] &&
               q[2] % k[2] == 0 && q[3] == k[3] && std::equal(k.begin(), k.end() - 1, v.begin()),
           "flash_attention_npu: the shapes of the query, the key and the value do not match.");
  if (!mask) return;
  const auto m = mask->shape();
  PD_CHECK(m.size() == 4 && (m[0] == 1 || m[0] == q[0]) && (m[1] == 1 || m[1] == q[2]) &&
               (m[2] == 1 || m[2] == q[1]) && m[3] == k[1],
           "flash_attention_npu: the mask is not [rows, heads, queries, keys].");
}

std::vector<Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value, const Optional& /*seed*/,
                            const Optional& mask, const Optional& query_lengths, const Optional& key_lengths,
                            float dropout, bool is_causal, bool /*returns_softmax*/, bool /*is_test*/,
                            bool /*is_mask_causal*/, bool has_lengths) {
  PD_CHECK(dropout == 0 && !has_lengths && !query_lengths && !key_lengths,
           "flash_attention_npu: the emulated device has no dropout, and no rows of several sequences.");
  check_shapes(query, key, value, mask);
  const auto shape = query.shape();
  Tensor output = empty({shape[0], shape[1], shape[2], value.shape()[3]}, value.dtype(), query.place());
  Tensor log_sums = empty({shape[0], shape[2], shape[1]}, DataType::FLOAT32, query.place());
  const auto launch = launch_on(query.place());
  Operands operands{Floats::of(query), Floats::of(key), Floats::of(value), Floats(output), Floats(log_sums),
                    mask, is_causal};
  operands.for_each_head([](const attention::Head& head, auto) { attention::forward(head); });
  operands.output.write(output);
  operands.log_sums.write(log_sums);
  return {output, log_sums};
}

std::vector<Tensor> backward(const Tensor& query, const Tensor& key, const Tensor& value, const Optional& mask,
                             const Tensor& output, const Tensor& log_sums, const Tensor& gradient, bool is_causal) {
  std::vector<Tensor> results;
  for (const Tensor* input : {&query, &key, &value}) {
    results.push_back(empty(input->shape(), input->dtype(), query.place()));
  }
  const auto launch = launch_on(query.place());
  Operands operands{Floats::of(query), Floats::of(key), Floats::of(value), Floats::of(output), Floats::of(log_sums),
                    mask, is_causal};
  Floats of_output = Floats::of(gradient), of_query(query), of_key(key), of_value(value);
  operands.for_each_head([&](const attention::Head& head, auto part) {
    attention::backward(head, {part(of_output), part(of_query), part(of_key), part(of_value)});
  });
  of_query.write(results[0]);
  of_key.write(results[1]);
  of_value.write(results[2]);
  return results;
}

}  // namespace
}  // namespace emu

PD_BUILD_OP(flash_attention_npu)
    .Inputs({"query", "key", "value", paddle::Optional("seed"), paddle::Optional("mask"),
             paddle::Optional("query_lengths"), paddle::Optional("key_lengths")})
    .Attrs({"dropout: float", "is_causal: bool", "returns_softmax: bool", "is_test: bool", "is_mask_causal: bool",
            "has_lengths: bool"})
    .Outputs({"output", "log_sums"})
    .SetKernelFn(PD_KERNEL(emu::forward));

PD_BUILD_GRAD_OP(flash_attention_npu)
    .Inputs({"query", "key", "value", paddle::Optional("mask"), "output", "log_sums", paddle::Grad("output")})
    .Attrs({"is_causal: bool"})
    .Outputs({paddle::Grad("query"), paddle::Grad("key"), paddle::Grad("value")})
    .SetKernelFn(PD_KERNEL(emu::backward));
