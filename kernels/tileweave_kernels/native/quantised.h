// A view of a quantised matrix, which is expanded piece by piece as it is read.
//
// `tileweave_plan.moe.packing` has the rule. Here the two codes of a byte always lie in one row.
#pragma once

#include "codes.h"
#include "matrix.h"

namespace tileweave {

// What the matrices of a stack share. Strides are in bytes.
struct Coding {
  Codes codes;
  Index block_rows, block_columns, row_stride, column_stride;
  c10::ScalarType scale_dtype;
  Index scale_row_stride, scale_column_stride;

  C10_ALWAYS_INLINE float scale(const char* at) const {
    switch (scale_dtype) {
      case c10::kFloat:
        return *reinterpret_cast<const float*>(at);
      case c10::kBFloat16:
        return *reinterpret_cast<const c10::BFloat16*>(at);
      case c10::kHalf:
        return *reinterpret_cast<const c10::Half*>(at);
      default:
        return kPowers[static_cast<uint8_t>(*at)];
    }
  }

 private:
  // 2^(s - 127), of which the first is subnormal. The last byte is NaN.
  static constexpr std::array<float, 256> kPowers = [] {
    std::array<float, 256> powers{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      powers[byte] = std::bit_cast<float>(byte << 23U | (byte % 255 ? 0 : 1U << 22U));
    }
    return powers;
  }();
};

struct Quantised {
  const Coding* coding = nullptr;
  const uint8_t* codes = nullptr;
  const char* scales = nullptr;
  Index first_row = 0, first_column = 0;

  explicit operator bool() const { return coding != nullptr; }

  Quantised from(Index row, Index column) const {
    return {coding, codes, scales, first_row + row, first_column + column};
  }

  const uint8_t* codes_at(Index row, Index column) const {
    return codes + (first_row + row) * coding->row_stride +
           coding->codes.bytes(first_column + column) * coding->column_stride;
  }

  const char* scale_at(Index row, Index column) const {
    return scales + (first_row + row) / coding->block_rows * coding->scale_row_stride +
           (first_column + column) / coding->block_columns * coding->scale_column_stride;
  }

  // Into the dense rows of `target`. Values are rounded to `Rounded`, as an expanded stack's are.
  template <class Rounded, class T>
  void expand(Index num_rows, Index num_columns, T* __restrict target, Index stride) const {
    const Coding own = *coding;
    const Index in_runs = columns_in_runs(num_columns);
    for (Index column = 0; column < in_runs; column += kRun) {
      const uint8_t* bytes = codes_at(0, column);
      const char* scale = scale_at(0, column);
      for (Index row = 0, in_block = first_row % own.block_rows; row < num_rows; ++row) {
        Run run = own.codes.run(bytes + row * own.row_stride);
        for (const float factor = own.scale(scale); Eight& part : run.parts) {
          part *= factor;
        }
        store_run<Rounded>(run, target + row * stride + column);
        if (++in_block == own.block_rows) {
          in_block = 0;
          scale += own.scale_row_stride;
        }
      }
    }
    for (Index row = 0; in_runs < num_columns && row < num_rows; ++row) {
      for (Index column = in_runs; column < num_columns; ++column) {
        target[row * stride + column] = static_cast<Rounded>(value(row, column));
      }
    }
  }

  // Of a row with `values`. The row's own values are not rounded.
  float dot(Index row, const float* values, Index count) const {
    const Coding own = *coding;
    const Index in_runs = columns_in_runs(count);
    const uint8_t* bytes = codes_at(row, 0);
    const char* scale = scale_at(row, 0);
    Eight sums{};
    for (Index at = 0, in_block = first_column % own.block_columns; at < in_runs; at += kRun) {
      const auto [parts] = own.codes.run(bytes + own.codes.bytes(at));
      const auto* others = reinterpret_cast<const Eight*>(values + at);
      sums += (parts[0] * others[0] + parts[1] * others[1] +
               (parts[2] * others[2] + parts[3] * others[3])) *
              own.scale(scale);
      in_block += kRun;
      if (in_block == own.block_columns) {
        in_block = 0;
        scale += own.scale_column_stride;
      }
    }
    float sum = sums[0] + sums[1] + (sums[2] + sums[3]) + (sums[4] + sums[5] + (sums[6] + sums[7]));
    for (Index at = in_runs; at < count; ++at) {
      sum += value(row, at) * values[at];
    }
    return sum;
  }

 private:
  // The rest are decoded one by one.
  Index columns_in_runs(Index count) const {
    const bool aligned = first_column % kRun == 0 && coding->block_columns % kRun == 0;
    return aligned && coding->column_stride == 1 ? count - count % kRun : 0;
  }

  float value(Index row, Index column) const {
    return coding->codes.value(*codes_at(row, column), first_column + column) *
           coding->scale(scale_at(row, column));
  }

  template <class Rounded, class T>
  C10_ALWAYS_INLINE static void store_run(const Run& run, T* target) {
    const auto* values = reinterpret_cast<const float*>(&run);
    std::array<Rounded, kRun> rounded;  // NOLINT: it is written before it is read.
    Rounded* narrow =
        std::is_same_v<Rounded, T> ? reinterpret_cast<Rounded*>(target) : rounded.data();
    for (Index at = 0; at < kRun; at += 2 * kLanes) {
      store_vectors(load_vector(values + at), load_vector(values + at + kLanes), narrow + at);
    }
    if constexpr (!std::is_same_v<Rounded, T>) {
      for (Index at = 0; at < kRun; at += kLanes) {
        load_vector(narrow + at).store(target + at);
      }
    }
  }
};

}  // namespace tileweave
