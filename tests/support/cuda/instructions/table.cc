#include "instructions/table.h"

#include <map>
#include <string>

#include "ptx/names.h"

namespace {

using std::string_view;

auto& rows = *new std::vector<Row>;

void fill_table() {
  for (auto add : {add_integer_rows, add_bit_rows, add_float_rows, add_comparison_rows, add_conversion_rows,
                   add_memory_rows, add_atomic_rows, add_async_copy_rows, add_control_rows, add_collective_rows,
                   add_matrix_rows}) {
    add(Table{});
  }
}

bool is_among(string_view word, string_view choices, char separator) {
  do {
    if (split_off(choices, separator) == word) return true;
  } while (!choices.empty());
  return false;
}

bool matches(const Row& row, string_view opcode) {
  for (string_view pattern = row.pattern; !pattern.empty();) {
    string_view choices = split_off(pattern, '.'), rest = opcode;
    bool optional = choices.ends_with('?');
    choices.remove_suffix(optional);
    if (is_among(split_off(rest, '.'), choices == "T" ? row.type : choices, '|')) opcode = rest;
    else if (!optional) return false;
  }
  return opcode.empty();
}

const Row& search(const std::string& opcode, const std::string& shape) {
  const Row* other_operands = nullptr;
  for (const Row& row : rows) {
    if (!matches(row, opcode)) continue;
    if (is_among(shape, row.shapes, ' ')) return row;
    other_operands = &row;
  }
  if (!other_operands) fail(INVALID_PTX, "unknown instruction %s", opcode.c_str());
  fail(INVALID_PTX, "%s takes operands like \"%s\", and not \"%s\"", opcode.c_str(), other_operands->shapes,
       shape.c_str());
}

}  // namespace

void Table::add(const char* pattern, const char* shapes, Handler execute) const {
  rows.push_back({pattern, type, shapes, first_target, flow, execute});
}

const Row& find_row(string_view opcode, string_view shape, int target) {
  static auto& known = *new std::map<std::string, const Row*>;
  if (rows.empty()) fill_table();
  std::string name(opcode), operands(shape);
  const Row*& row = known[name + ' ' + operands];
  if (!row) row = &search(name, operands);
  if (row->since > target) {
    fail(INVALID_PTX, "%s needs sm_%d, and the target is sm_%d", name.c_str(), row->since, target);
  }
  return *row;
}
