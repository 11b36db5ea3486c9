// The experts' matrices of one name, or their gradients.
#pragma once

#include <optional>

#include "../arguments.h"
#include "../packing.h"

namespace tileweave::moe {

// False if the pass has none.
class Parameter {
 public:
  Index halves, height = 0, width = 0;

  // One tensor holds both halves, unless there is a `second`.
  Parameter(const Arguments& in, const std::string& name, Index halves, std::string second = "")
      : halves(halves) {
    const Operand* operand = in.find(name);
    if (!operand) {
      return;
    }
    const bool is_pair = halves == 2 && in.find(second);
    height = is_pair ? operand->height : operand->height / halves;
    width = operand->width;
    second = is_pair ? second : name;
    second_row_ = is_pair ? 0 : height;
    stacks_ = {in.stack(name), in.stack(second)};
    if (in.find(name + "_scales")) {
      scales_ = {in.stack(name + "_scales"), in.stack(second + "_scales")};
      read_coding(in, name);
    }
  }

  explicit operator bool() const { return height > 0; }

  // Of a stack that is not quantised.
  Matrix operator()(Index expert, Index half) const {
    return stacks_[half][expert].from(half * second_row_);
  }

  Factor factor(Index expert, Index half, bool sums_rows) const {
    if (!coding_) {
      return Factor{(*this)(expert, half), sums_rows}.as_stored();
    }
    const Quantised matrix{&*coding_, reinterpret_cast<uint8_t*>(stacks_[half][expert].data),
                           scales_[half][expert].data};
    const Index row = half * second_row_;
    return {{nullptr, dtype_},
            sums_rows != turned_,
            turned_ ? matrix.from(0, row) : matrix.from(row, 0)};
  }

 private:
  void read_coding(const Arguments& in, const std::string& name) {
    dtype_ = in.matrix("x").dtype;
    turned_ = in.whole(name + "_by_columns");
    const Matrix codes = turned_ ? stacks_[0].first.transposed() : stacks_[0].first;
    const Matrix scales = turned_ ? scales_[0].first.transposed() : scales_[0].first;
    const auto size = static_cast<Index>(c10::elementSize(scales.dtype));
    coding_ = {Codes(in.pointer<float>(name + "_table"), in.whole(name + "_high_first")),
               in.whole(name + (turned_ ? "_block_columns" : "_block_rows")),
               in.whole(name + (turned_ ? "_block_rows" : "_block_columns")),
               codes.row_stride,
               codes.column_stride,
               scales.dtype,
               scales.row_stride * size,
               scales.column_stride * size};
  }

  std::array<Stack, 2> stacks_, scales_;
  Index second_row_ = 0;
  std::optional<Coding> coding_;
  c10::ScalarType dtype_ = c10::kFloat;
  bool turned_ = false;
};

}  // namespace tileweave::moe
