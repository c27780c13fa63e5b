#include "attention.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace emu::attention {
namespace {

constexpr int kBlockQueries = 64;
constexpr float kHiddenScore = -1e30f;  // below this, a mask has hidden the key

// Paddle's wheel ships MKL.
template <class Function>
Function* from_mkl(const char* name) {
  void* library = dlopen("libmklml_intel.so", RTLD_LAZY);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("emulated device: Paddle's MKL has no ") + name);
  return reinterpret_cast<Function*>(function);
}

enum Form { kPlain = 111, kTransposed = 112 };  // as CBLAS numbers them

// result = factor * left * right + kept * result, which has `rows` by `columns` elements.
void multiply(Rows left, Form left_form, Rows right, Form right_form, int rows, int columns, int depth, float factor,
              float kept, Rows result) {
  using Gemm = void(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);
  static const auto gemm = from_mkl<Gemm>("cblas_sgemm");
  constexpr int kRowMajor = 101;
  gemm(kRowMajor, left_form, right_form, rows, columns, depth, factor, left.values, left.stride, right.values,
       right.stride, kept, result.values, result.stride);
}

// Some consecutive queries, with their scores for the keys that the last of them sees.
class Block {
 public:
  Block(const Head& head, int first, std::vector<float>& scratch)
      : head_(head),
        first(first),
        queries(std::min(kBlockQueries, head.queries - first)),
        keys(std::max(1, seen_by(queries - 1))),
        scale(1 / std::sqrt(static_cast<float>(head.width))),
        scores{scratch.data(), keys} {
    multiply(part_of(head.query), kPlain, head.key, kTransposed, queries, keys, head.width, scale, 0, scores);
    for (int row = 0; head.add_mask && row < queries; ++row) head.add_mask(first + row, scores[row], seen_by(row));
  }

  Rows part_of(Rows all) const { return {all[first], all.stride}; }

  int seen_by(int row) const {
    return head_.is_causal ? std::max(0, first + row + 1 + head_.keys - head_.queries) : head_.keys;
  }

  // Turns a row into exp(score - shift). An infinite shift gives zeros.
  void exponentiate(int row, float shift) {
    static const auto exponentials = from_mkl<void(int, const float*, float*)>("vsExp");
    const int count = std::isinf(shift) ? 0 : seen_by(row);
    float* values = scores[row];
    for (int key = 0; key < count; ++key) values[key] -= shift;
    if (count) exponentials(count, values, values);
    std::fill(values + count, values + keys, 0.f);
  }

 private:
  const Head& head_;

 public:
  const int first, queries, keys;
  const float scale;
  const Rows scores;
};

}  // namespace

void forward(const Head& head) {
  std::vector<float> scratch(static_cast<size_t>(kBlockQueries) * head.keys);
  for (int first = 0; first < head.queries; first += kBlockQueries) {
    Block block(head, first, scratch);
    float sums[kBlockQueries];
    for (int row = 0; row < block.queries; ++row) {
      const float* scores = block.scores[row];
      float largest = kHiddenScore;
      for (int key = 0, count = block.seen_by(row); key < count; ++key) largest = std::max(scores[key], largest);
      const bool sees_none = largest == kHiddenScore;
      block.exponentiate(row, sees_none ? INFINITY : largest);
      sums[row] = sees_none ? 1 : std::reduce(scores, scores + block.keys);
      head.log_sums[first + row] = sees_none ? INFINITY : largest + std::log(sums[row]);
    }
    const Rows output = block.part_of(head.output);
    multiply(block.scores, kPlain, head.value, kPlain, block.queries, head.value_width, block.keys, 1, 0, output);
    for (int row = 0; row < block.queries; ++row) {
      for (int column = 0; column < head.value_width; ++column) output[row][column] /= sums[row];
    }
  }
}

void backward(const Head& head, const Gradients& gradients) {
  std::vector<float> scratch(static_cast<size_t>(kBlockQueries) * head.keys), other_scratch(scratch);
  for (int first = 0; first < head.queries; first += kBlockQueries) {
    Block block(head, first, scratch);
    const int queries = block.queries, keys = block.keys;
    const Rows of_output = block.part_of(gradients.output), of_scores{other_scratch.data(), keys};
    multiply(of_output, kPlain, head.value, kTransposed, queries, keys, head.value_width, 1, 0, of_scores);
    for (int row = 0; row < queries; ++row) {
      block.exponentiate(row, head.log_sums[first + row]);
      const float* output = head.output[first + row];
      const float mean = std::inner_product(output, output + head.value_width, of_output[row], 0.f);
      for (int key = 0; key < keys; ++key) of_scores[row][key] = block.scores[row][key] * (of_scores[row][key] - mean);
    }
    const Rows query = block.part_of(head.query), of_query = block.part_of(gradients.query);
    multiply(block.scores, kTransposed, of_output, kPlain, keys, head.value_width, queries, 1, 1, gradients.value);
    multiply(of_scores, kTransposed, query, kPlain, keys, head.width, queries, block.scale, 1, gradients.key);
    multiply(of_scores, kPlain, head.key, kPlain, queries, head.width, keys, block.scale, 1, of_query);
  }
}

}  // namespace emu::attention
