// What Python hands to a pass: operands and numbers by name, as `native/workers.py` packs them.
#pragma once

#include <algorithm>
#include <stdexcept>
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
    matrix.data += expert * stride * static_cast<Index>(c10::elementSize(first.dtype));
    return matrix;
  }
};

// A stack of matrices. A buffer of rows is a stack of one.
struct Operand {
  const char* name;
  Index dtype, height, width, stride, row_stride, column_stride;
};

struct Number {
  const char* name;
  double value;
};

template <class T>
struct List {
  const T* items;
  Index count;

  const T* begin() const { return items; }
  const T* end() const { return items + count; }

  const T* find(std::string_view name) const {
    const T* item = std::find_if(begin(), end(), [&](const T& each) { return name == each.name; });
    return item == end() ? nullptr : item;
  }
};

// What stays the same from call to call. An op's value is its code in the task table.
struct Binding {
  List<Operand> operands;
  List<Number> numbers, ops;
};

// After it come the addresses of the binding's operands.
struct Call {
  Index num_tokens, num_rows, num_threads;
};

struct Arguments {
  const Binding& binding;
  const Call& call;

  double number(std::string_view name) const {
    if (const Number* found = binding.numbers.find(name)) {
      return found->value;
    }
    throw std::invalid_argument("there is no number called " + std::string(name));
  }

  float real(std::string_view name) const { return static_cast<float>(number(name)); }

  Index whole(std::string_view name) const { return static_cast<Index>(number(name)); }

  const Operand* find(std::string_view name) const { return binding.operands.find(name); }

  // Null if there is no such operand.
  template <class T>
  T* pointer(std::string_view name) const {
    const Operand* operand = find(name);
    const auto* addresses = reinterpret_cast<void* const*>(&call + 1);
    return operand ? static_cast<T*>(addresses[operand - binding.operands.begin()]) : nullptr;
  }

  // False if there is no such operand.
  Matrix matrix(std::string_view name) const { return stack(name).first; }

  Stack stack(std::string_view name) const {
    const Operand* operand = find(name);
    if (!operand) {
      return {};
    }
    const auto dtype = static_cast<c10::ScalarType>(operand->dtype);
    return {{pointer<char>(name), dtype, operand->row_stride, operand->column_stride},
            operand->stride};
  }
};

}  // namespace tileweave
