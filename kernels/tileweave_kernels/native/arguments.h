// What Python hands to a pass: tensors and numbers, by name.
#pragma once

#include <ATen/core/Dict.h>
#include <ATen/core/Tensor.h>
#include <sys/mman.h>

#include <string>
#include <string_view>
#include <vector>

#include "matrix.h"

namespace tileweave {

// One matrix for each expert.
struct Stack {
  Matrix first;
  Index stride = 0;

  Matrix operator[](Index expert) const {
    Matrix matrix = first;
    matrix.data += expert * stride * first.value_bytes();
    return matrix;
  }
};

struct Arguments {
  c10::ArrayRef<std::string> ops;
  c10::ArrayRef<std::string> names;
  at::TensorList tensors;
  c10::Dict<std::string, double> numbers;

  float real(const std::string& name) const { return static_cast<float>(numbers.at(name)); }

  float real(const std::string& name, float otherwise) const {
    return numbers.contains(name) ? real(name) : otherwise;
  }

  Index whole(const std::string& name) const { return static_cast<Index>(numbers.at(name)); }

  const at::Tensor* find(std::string_view name) const {
    const auto place = std::find(names.begin(), names.end(), name);
    return place == names.end() ? nullptr : &tensors[place - names.begin()];
  }

  // Null if there is no such tensor.
  template <class T>
  T* pointer(std::string_view name) const {
    const at::Tensor* tensor = find(name);
    return tensor ? tensor->data_ptr<T>() : nullptr;
  }

  // A dense tensor, with a row for each entry along its first axis. False if there is none.
  Matrix matrix(std::string_view name) const {
    const at::Tensor* tensor = find(name);
    if (!tensor || tensor->numel() == 0) {
      return {};
    }
    TORCH_CHECK(tensor->is_contiguous(), name, " is not contiguous");
    return view(*tensor, name, tensor->numel() / tensor->size(0), 1);
  }

  Stack stack(std::string_view name) const {
    const at::Tensor* tensor = find(name);
    if (!tensor) {
      return {};
    }
    return {view(*tensor, name, tensor->stride(1), tensor->stride(2)), tensor->stride(0)};
  }

  // Faults on the small pages of fresh results can take as long as the arithmetic.
  void ask_for_huge_pages() const {
#ifdef MADV_HUGEPAGE
    constexpr size_t kHugePage = size_t{2} << 20U;
    for (const at::Tensor& tensor : tensors.slice(0, whole("num_fresh"))) {
      void* start = tensor.storage().mutable_data();
      size_t size = tensor.storage().nbytes();
      if (std::align(kHugePage, kHugePage, start, size)) {
        madvise(start, size - size % kHugePage, MADV_HUGEPAGE);
      }
    }
#endif
  }

 private:
  static Matrix view(const at::Tensor& tensor, std::string_view name, Index rows, Index columns) {
    const c10::ScalarType dtype = tensor.scalar_type();
    TORCH_CHECK(
        tensor.is_cpu() && (dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf),
        name, " is a ", tensor.toString(), ", which the native kernels cannot read");
    // Not the mutable pointer, which would copy a tensor that is shared until written.
    return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())), dtype, rows, columns};
  }
};

}  // namespace tileweave
