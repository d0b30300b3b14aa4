// The instruction table. Each file of this folder adds the rows of one family, with the meaning that NVIDIA's
// PTX manual gives them. The first row that fits an instruction is taken.
#pragma once

#include <bit>
#include <string_view>
#include <type_traits>
#include <utility>

#include "machine/warp.h"

struct Row {
  // The opcode's words in order. `a|b` is either word, `a|b?` is either or none, and `T` is the row's `type`.
  const char* pattern;
  const char* type;
  // The lists of operands that it takes, apart by spaces. A letter is one operand: r a register or immediate,
  // n a negated predicate, p a pair `d|p`, m an address, l a label, and a digit a vector of that length.
  const char* shapes;
  int since;  // The first target that has it: 80 for sm_80.
  Flow flow;
  Handler execute;
};

// A fault if there is none, or none for this target.
const Row& find_row(std::string_view opcode, std::string_view shape, int target);

template <class T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, bool>) return bits & 1;
  else if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(bits));
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(bits);
  else return T(bits);
}

// A GPU's f32 arithmetic gives one canonical NaN, whatever went in.
template <class T>
u64 to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) return value == value ? std::bit_cast<u32>(value) : 0x7FFFFFFFu;
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<u64>(value);
  else return u64(value);
}

// The low bits of a register, extended as the type says.
inline s64 extend(u64 bits, Type type) {
  int spare = 64 - type.bits;
  return type.is_signed() ? s64(bits << spare) >> spare : s64(bits << spare >> spare);
}

// Makes a handler of a lambda on one lane's sources. It runs for all lanes, so that the loop is vectorised.
template <class Lambda, class Signature = decltype(&Lambda::operator())>
struct Lanewise;

template <class Lambda, class Result, class... Sources>
struct Lanewise<Lambda, Result (Lambda::*)(Sources...) const> {
  static const char* shape() { return &"rrrrr"[4 - sizeof...(Sources)]; }

  static void execute(const Instruction& in, Warp& warp) { run(in, warp, std::index_sequence_for<Sources...>{}); }

  template <size_t... I>
  static void run(const Instruction& in, Warp& warp, std::index_sequence<I...>) {
    const u64* sources[] = {warp[in.operands[I + 1]].lane...};
    Values scratch;
    u64* results = warp.active == ALL_LANES ? warp[in.operands[0]].lane : scratch.lane;
#pragma GCC ivdep
    for (u64 lane = 0; lane < LANES; ++lane) results[lane] = to_bits(Lambda{}(from_bits<Sources>(sources[I][lane])...));
    if (results == scratch.lane) warp.write(in.operands[0], scratch);
  }
};

// Makes a handler of a function on one lane's bits that also reads the modifiers. Slower, and more general.
template <u64 (*FUNCTION)(const Instruction&, u64, u64, u64)>
void each_lane(const Instruction& in, Warp& warp) {
  Values &d = warp[in.operands[0]], &a = warp[in.operands[1]], &b = warp[in.operands[2]], &c = warp[in.operands[3]];
  for (u32 lane : Each{warp.active}) d[lane] = FUNCTION(in, a[lane], b[lane], c[lane]);
}

// Adds rows. `since`, `of` and `with` give a table whose rows have that target, type or flow.
struct Table {
  int first_target = 0;
  const char* type = "";
  Flow flow = Flow::straight;

  Table since(int target) const { return {target > first_target ? target : first_target, type, flow}; }
  Table of(const char* other) const { return {first_target, other, flow}; }
  Table with(Flow other) const { return {first_target, type, other}; }

  void add(const char* pattern, const char* shapes, Handler execute) const;

  template <class Lambda>
  void add(const char* pattern, Lambda) const {
    add(pattern, Lanewise<Lambda>::shape(), Lanewise<Lambda>::execute);
  }
};

void add_integer_rows(Table table);
void add_bit_rows(Table table);
void add_float_rows(Table table);
void add_comparison_rows(Table table);
void add_conversion_rows(Table table);
void add_memory_rows(Table table);
void add_atomic_rows(Table table);
void add_async_copy_rows(Table table);
void add_control_rows(Table table);
void add_collective_rows(Table table);
void add_matrix_rows(Table table);
