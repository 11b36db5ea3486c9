// A view of a quantised matrix, which is expanded piece by piece as it is read.
//
// `tileweave_plan.moe.packing` has the rule. Here the two codes of a byte always lie in one row.
#pragma once

#include <c10/util/FunctionRef.h>

#include "codes.h"
#include "matrix.h"

namespace tileweave {

// A scale of 2^(byte - 127), of which the first is subnormal. The last byte is NaN.
struct Exponent {
  static constexpr std::array<float, 256> kPowers = [] {
    std::array<float, 256> powers{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      powers[byte] = std::bit_cast<float>(byte << 23U | (byte % 255 ? 0 : 1U << 22U));
    }
    return powers;
  }();
  uint8_t byte;

  operator float() const { return kPowers[byte]; }
};

// What the matrices of a stack share. Strides are in bytes.
struct Coding {
  Codes codes;
  Index block_rows, block_columns, row_stride, column_stride;
  c10::ScalarType scale_dtype;
  Index scale_row_stride, scale_column_stride;

  // Calls `use` with a scale's pointer, of the type that it holds.
  template <class Use>
  C10_ALWAYS_INLINE auto with_scale(const char* at, Use use) const {
    switch (scale_dtype) {
      case c10::kFloat:
        return use(reinterpret_cast<const float*>(at));
      case c10::kBFloat16:
        return use(reinterpret_cast<const c10::BFloat16*>(at));
      case c10::kHalf:
        return use(reinterpret_cast<const c10::Half*>(at));
      default:
        return use(reinterpret_cast<const Exponent*>(at));
    }
  }

  C10_ALWAYS_INLINE float scale(const char* at) const {
    return with_scale(at, [](const auto* typed) __attribute__((always_inline)) {
      return static_cast<float>(*typed);
    });
  }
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

  // Into the dense rows of `target`, with the values rounded to `dtype` as an expanded stack's are.
  template <class T>
  void expand(Index num_rows, Index num_columns, c10::ScalarType dtype, T* __restrict target,
              Index stride) const {
    const Index in_runs = columns_in_runs(num_columns);
    coding->codes.with_decoder([&, own = *coding](auto decode) {
      for (Index column = 0; column < in_runs; column += kRun) {
        const uint8_t* bytes = codes_at(0, column);
        const char* scale = scale_at(0, column);
        for (Index row = 0, in_block = first_row % own.block_rows; row < num_rows; ++row) {
          store_run(decode(bytes + row * own.row_stride), own.scale(scale), dtype,
                    target + row * stride + column);
          if (++in_block == own.block_rows) {
            in_block = 0;
            scale += own.scale_row_stride;
          }
        }
      }
    });
    for (Index row = 0; in_runs < num_columns && row < num_rows; ++row) {
      for (Index column = in_runs; column < num_columns; ++column) {
        target[row * stride + column] = rounded(value(row, column), dtype);
      }
    }
  }

  // Hands `put` each row's number and its dot product with `values`. Nothing is rounded.
  void dots(Index num_rows, const float* values, Index count,
            c10::function_ref<void(Index, float)> put) const {
    const Index in_runs = columns_in_runs(count);
    std::vector<Index> scale_offsets(in_runs / kRun);
    for (Index run = 0; run < in_runs / kRun; ++run) {
      scale_offsets[run] = scale_at(0, run * kRun) - scale_at(0, 0);
    }
    coding->codes.with_decoder([&](auto decode) {
      coding->with_scale(scales, [&]<class Scale>(const Scale* /*typed*/) {
        for (Index row = 0; row < num_rows; ++row) {
          float sum = dot_of_runs<Scale>(decode, codes_at(row, 0), coding->codes.bytes(kRun),
                                         scale_at(row, 0), scale_offsets, values);
          for (Index at = in_runs; at < count; ++at) {
            sum += value(row, at) * values[at];
          }
          put(row, sum);
        }
      });
    });
  }

 private:
  static constexpr Index kBytesAhead = 2048;

  template <class Scale>
  C10_NOINLINE static float dot_of_runs(const auto& given, const uint8_t* bytes, Index run_bytes,
                                        const char* scales, const std::vector<Index>& scale_offsets,
                                        const float* values) {
    const auto decode = given;
    Vec sums(0), others(0);
#pragma GCC unroll 2
    for (const Index offset : scale_offsets) {
      __builtin_prefetch(bytes + kBytesAhead);
      const Run run = decode(bytes);
      Vec sum = run[0] * load_vector(values);
      c10::ForcedUnroll<kRun / kLanes - 1>()([&](auto at) __attribute__((always_inline)) {
        sum = at::vec::fmadd(run[at + 1], load_vector(values + (at + 1) * kLanes), sum);
      });
      const Vec scale(static_cast<float>(*reinterpret_cast<const Scale*>(scales + offset)));
      sums = at::vec::fmadd(sum, scale, std::exchange(others, sums));
      bytes += run_bytes;
      values += kRun;
    }
    return sum_of(sums + others);
  }

  // The rest are decoded one by one.
  Index columns_in_runs(Index count) const {
    const bool aligned = first_column % kRun == 0 && coding->block_columns % kRun == 0;
    return aligned && coding->column_stride == 1 ? count - count % kRun : 0;
  }

  float value(Index row, Index column) const {
    return coding->codes.value(*codes_at(row, column), first_column + column) *
           coding->scale(scale_at(row, column));
  }

  static float rounded(float value, c10::ScalarType dtype) {
    if (dtype == c10::kHalf) {
      return c10::Half(value);
    }
    return dtype == c10::kBFloat16 ? static_cast<float>(c10::BFloat16(value)) : value;
  }

  template <class T>
  C10_ALWAYS_INLINE static void store_run(Run run, float scale, c10::ScalarType dtype, T* target) {
    using Bits [[gnu::vector_size(sizeof(Vec))]] = uint32_t;
    const auto as_float = [&](Vec values) __attribute__((always_inline)) {
      if (std::is_same_v<T, float> && dtype == c10::kBFloat16) {
        const auto bits = std::bit_cast<Bits>(values);
        return std::bit_cast<Vec>((bits + 0x7FFFU + (bits >> 16U & 1U)) & 0xFFFF0000U);
      }
      return values;
    };
    if (std::is_same_v<T, float> && std::isnan(scale)) {
      scale = std::numeric_limits<float>::quiet_NaN();  // Rounding could carry another's bits over.
    }
    c10::ForcedUnroll<kRun / kLanes / 2>()([&](auto at) __attribute__((always_inline)) {
      store_vectors(as_float(run[2 * at] * Vec(scale)), as_float(run[2 * at + 1] * Vec(scale)),
                    target + 2 * at * kLanes);
    });
    if constexpr (std::is_same_v<T, float>) {
      std::array<c10::Half, kRun> halves;  // NOLINT: it is written before it is read.
      const Matrix row{reinterpret_cast<char*>(halves.data()), c10::kHalf};
      if (dtype == c10::kHalf) {
        row.store_rounded(0, target, kRun);
      }
    }
  }
};

}  // namespace tileweave
