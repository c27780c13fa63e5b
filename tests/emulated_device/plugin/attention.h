// Attention for one head, in fp32. Scores exist for a block of queries at a time, in memory that is not the device's.
#pragma once

#include <functional>

namespace emu::attention {

// A matrix with a row for each token.
struct Rows {
  float* values;
  int stride;

  float* operator[](int row) const { return values + static_cast<long>(row) * stride; }
};

struct Head {
  int queries, keys, width, value_width;
  bool is_causal;  // the last query sees all keys, and each earlier one a key fewer
  Rows query, key, value, output;
  float* log_sums;  // of the exponentials of each query's scores
  std::function<void(int query, float* scores, int count)> add_mask;  // may be empty
};

struct Gradients {
  Rows output, query, key, value;
};

// Writes `output` and `log_sums`. A query that sees no key gives zeros.
void forward(const Head& head);

// Adds to the gradients of the query, the key and the value.
void backward(const Head& head, const Gradients& gradients);

}  // namespace emu::attention
