// Moves, logic, shifts and bit fields.
#include <algorithm>

#include "instructions/table.h"

namespace {

u64 low_bits(u32 count) { return count >= 64 ? ~u64(0) : (u64(1) << count) - 1; }

// The first element of a vector is the lowest.
void pack(const Instruction& in, Warp& warp) {
  u32 parts = in.count - 1, width = in.types[0].bits / parts;
  Values packed{};
  for (u32 part = 0; part < parts; ++part) {
    const Values& source = warp[in.operands[1 + part]];
    for (u32 lane = 0; lane < LANES; ++lane) packed[lane] |= (source[lane] & low_bits(width)) << part * width;
  }
  warp.write(in.operands[0], packed);
}

void unpack(const Instruction& in, Warp& warp) {
  u32 parts = in.count - 1, width = in.types[0].bits / parts;
  Values rest = warp[in.operands[parts]];
  for (u32 part = 0; part < parts; ++part) {
    warp.write(in.operands[part], rest);
    for (u64& bits : rest.lane) bits >>= width;
  }
}

// A shift by more than the width counts as a shift by the width.
template <class T>
constexpr auto shift_right = [](T a, u32 count) -> u64 {
  if constexpr (std::is_signed_v<T>) return s64(a) >> std::min<u64>(count, 63);
  else return count < 64 ? u64(a) >> u64(count) : 0;
};

template <class T>
constexpr auto extract_field = [](T a, u8 start, u8 length) -> u64 {
  // Past the top of `a`, a signed field repeats its sign, as the shift does.
  u64 field = shift_right<T>(a, start) & low_bits(length);
  bool negative = std::is_signed_v<T> && length && shift_right<T>(a, start + length - 1) & 1;
  return negative ? field | ~low_bits(length) : field;
};

constexpr auto insert_field = [](u64 field, u64 base, u8 start, u8 length) {
  if (start >= 64) return base;
  u64 mask = low_bits(length) << start;
  return (base & ~mask) | (field << start & mask);
};

// Each nibble picks one of the 8 bytes. With its top bit set it gives that byte's sign in all 8 bits.
constexpr auto permute = [](u32 a, u32 b, u64 selectors) {
  u64 bytes = u64(b) << 32 | a;
  auto pick = [=](u64 place) {
    u64 selector = selectors >> 4 * place, byte = bytes >> 8 * (selector & 7) & 0xFF;
    return (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * place;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
};

// The table is the function's value for a = 0xF0, b = 0xCC and c = 0xAA.
constexpr auto look_up_logic = [](u32 a, u32 b, u32 c, u32 truth) {
  u32 result = 0;
#pragma GCC unroll 8
  for (u32 row = 0; row < 8; ++row) {
    result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(truth >> row & 1);
  }
  return result;
};

u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

template <class T>
void add_counting_rows(Table table) {
  table.add("popc.T", [](T a) { return std::popcount(a); });
  table.add("clz.T", [](T a) { return std::countl_zero(a); });
  table.add("brev.T", [](T a) {
    T reversed = 0;
    for (u32 bit = 0; bit < 8 * sizeof(T); ++bit) reversed = reversed << 1 | (a >> bit & 1);
    return reversed;
  });
}

// The highest bit that is no sign bit, or -1.
template <class T>
constexpr auto find_top_bit = [](T a) { return 63 - std::countl_zero(u64(a < 0 ? ~a : a)); };

}  // namespace

void add_bit_rows(Table table) {
  Table any = table.of("pred|b16|b32|b64|u16|u32|u64|s16|s32|s64|f32|f64");
  any.add("mov.T", [](u64 a) { return a; });
  any.add("selp.T", [](u64 a, u64 b, u64 c) { return c & 1 ? a : b; });
  table.add("mov.b16|b32|b64", "r2 r4", pack);
  table.add("mov.b16|b32|b64", "2r 4r", unpack);

  // A predicate is the lowest bit of its register.
  Table logic = table.of("pred|b16|b32|b64");
  logic.add("and.T", [](u64 a, u64 b) { return a & b; });
  logic.add("or.T", [](u64 a, u64 b) { return a | b; });
  logic.add("xor.T", [](u64 a, u64 b) { return a ^ b; });
  logic.add("not.T", [](u64 a) { return ~a; });
  table.add("lop3.b32", look_up_logic);

  table.add("shl.b16|b32|b64", [](u64 a, u32 count) { return count < 64 ? a << u64(count) : 0; });
  table.add("shr.b16|u16", shift_right<u16>);
  table.add("shr.b32|u32", shift_right<u32>);
  table.add("shr.b64|u64", shift_right<u64>);
  table.add("shr.s16", shift_right<s16>);
  table.add("shr.s32", shift_right<s32>);
  table.add("shr.s64", shift_right<s64>);
  table.add("shf.l.wrap.b32", [](u32 a, u32 b, u32 c) { return joined(a, b) << (c & 31) >> 32; });
  table.add("shf.r.wrap.b32", [](u32 a, u32 b, u32 c) { return joined(a, b) >> (c & 31); });
  table.add("shf.l.clamp.b32", [](u32 a, u32 b, u32 c) { return joined(a, b) << std::min(c, 32u) >> 32; });
  table.add("shf.r.clamp.b32", [](u32 a, u32 b, u32 c) { return joined(a, b) >> std::min(c, 32u); });

  table.add("bfe.u32", extract_field<u32>);
  table.add("bfe.s32", extract_field<s32>);
  table.add("bfe.u64", extract_field<u64>);
  table.add("bfe.s64", extract_field<s64>);
  table.add("bfi.b32|b64", insert_field);
  table.add("prmt.b32", permute);

  add_counting_rows<u32>(table.of("b32"));
  add_counting_rows<u64>(table.of("b64"));
  table.add("bfind.u32", find_top_bit<u32>);
  table.add("bfind.s32", find_top_bit<s32>);
  table.add("bfind.u64", find_top_bit<u64>);
  table.add("bfind.s64", find_top_bit<s64>);
  table.add("bfind.shiftamt.u32", [](u32 a) { return a ? std::countl_zero(a) : -1; });
}
