// setp and testp.
#include <cmath>

#include "instructions/formats.h"
#include "instructions/table.h"

namespace {

template <class T>
u64 holds(u64 comparison, T a, T b) {
  u64 outcome = a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
  return (outcome & comparison) != 0;
}

// Combines both results with the last operand, if there is one, and stores them.
void store_results(const Instruction& in, Warp& warp, Values& first, Values& second) {
  if (in.logic != Logic::none) {
    for (u32 lane = 0; lane < LANES; ++lane) {
      u64 c = warp[in.operands[3]][lane] ^ in.source_negated;
      for (u64* t : {&first[lane], &second[lane]}) {
        *t = in.logic == Logic::and_ ? *t & c : in.logic == Logic::or_ ? *t | c : *t ^ c;
      }
    }
  }
  warp.write(in.operands[0], first);
  if (in.second_result != SINK) warp.write(in.second_result, second);
}

template <class T>
void compare(const Instruction& in, Warp& warp) {
  const Values &a = warp[in.operands[1]], &b = warp[in.operands[2]];
  Values result, opposite;
  for (u32 lane = 0; lane < LANES; ++lane) {
    result[lane] = holds(in.comparison, from_bits<T>(a[lane]), from_bits<T>(b[lane]));
    opposite[lane] = ~result[lane];
  }
  store_results(in, warp, result, opposite);
}

// For a pair of halves, the second result is that of the upper ones.
void compare_any_floats(const Instruction& in, Warp& warp) {
  Type type = in.types[0];
  Values first{}, second{};
  for (u32 lane : Each{warp.active}) {
    auto test = [&](int shift) {
      auto source = [&](int index) { return read_float(in, type.kind, warp[in.operands[index]][lane] >> shift); };
      return holds(in.comparison, source(1), source(2));
    };
    first[lane] = test(0);
    second[lane] = type.count == 2 ? test(16) : ~first[lane];
  }
  store_results(in, warp, first, second);
}

void add_setp(Table table, const char* pattern, Handler handler) {
  table.add(pattern, "rrr prr rrrr prrr rrrn prrn", handler);
}

template <class T>
void add_class_rows(Table table) {
  table.add("testp.finite.T", [](T a) { return std::isfinite(a); });
  table.add("testp.infinite.T", [](T a) { return std::isinf(a); });
  table.add("testp.number.T", [](T a) { return !std::isnan(a); });
  table.add("testp.notanumber.T", [](T a) { return std::isnan(a); });
}

}  // namespace

void add_comparison_rows(Table table) {
  const char* of_signed = "setp.eq|ne|lt|le|gt|ge.and|or|xor?.T";
  add_setp(table.of("s16"), of_signed, compare<s16>);
  add_setp(table.of("s32"), of_signed, compare<s32>);
  add_setp(table.of("s64"), of_signed, compare<s64>);

  const char* of_unsigned = "setp.eq|ne|lt|le|gt|ge|lo|ls|hi|hs.and|or|xor?.T";
  add_setp(table.of("u16|b16"), of_unsigned, compare<u16>);
  add_setp(table.of("u32|b32"), of_unsigned, compare<u32>);
  add_setp(table.of("u64|b64"), of_unsigned, compare<u64>);

  const char* of_floats = "setp.eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan.and|or|xor?.T";
  const char* with_ftz = "setp.eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan.and|or|xor?.ftz?.T";
  add_setp(table.of("f32"), of_floats, compare<float>);
  add_setp(table.of("f64"), of_floats, compare<double>);
  add_setp(table.of("f32|f16|f16x2"), with_ftz, compare_any_floats);
  add_setp(table.of("bf16|bf16x2").since(90), of_floats, compare_any_floats);

  add_class_rows<float>(table.of("f32"));
  add_class_rows<double>(table.of("f64"));
}
