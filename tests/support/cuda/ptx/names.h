// What PTX's modifiers and special registers mean.
#pragma once

#include <string_view>

#include "ptx/module.h"

// Its kind is `none` for a word that is no type.
Type type_named(std::string_view word);

// Whether an instruction may have these modifiers is the instruction table's business.
Modifiers modifiers_of(std::string_view opcode);

// Null for any other name.
decltype(Kernel::Special::value) special_register(std::string_view name);

// Removes and returns what comes before the first separator.
inline std::string_view split_off(std::string_view& text, char separator) {
  std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(first.size() + (first.size() < text.size()));
  return first;
}
