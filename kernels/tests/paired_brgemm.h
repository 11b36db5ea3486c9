// Stands in for oneDNN's BF16 micro-kernel, on processors that lack it, and keeps to its limits.
#pragma once

#include <ATen/native/CPUBlas.h>

namespace at::native::cpublas {

bool could_pack(ScalarType /*dtype*/) { return HAS_AMX; }

// The right matrix is [depth / 2, right_stride, 2].
void brgemm(int64_t rows, int64_t columns, int64_t depth, int64_t left_stride, int64_t right_stride,
            int64_t out_stride, const bool add, const BFloat16* left, const BFloat16* right,
            float* out, bool is_vnni) {
  TORCH_CHECK(is_vnni && rows > 0 && depth > 0 && depth % (HAS_AMX ? 32 : 2) == 0);
  TORCH_CHECK(left_stride >= depth && right_stride >= columns && out_stride >= columns);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      float sum = add ? out[row * out_stride + column] : 0;
      for (int64_t k = 0; k < depth; ++k) {
        const float factor = right[(k / 2 * right_stride + column) * 2 + k % 2];
        sum += static_cast<float>(left[row * left_stride + k]) * factor;
      }
      out[row * out_stride + column] = sum;
    }
  }
}

}  // namespace at::native::cpublas
