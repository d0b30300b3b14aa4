// Integer arithmetic.
#include <algorithm>

#include "instructions/table.h"

namespace {

s32 saturate(s64 value) { return std::clamp<s64>(value, INT32_MIN, INT32_MAX); }

// `Wide` holds any product of two `T`.
template <class T, class Wide>
void add_typed_rows(Table table) {
  constexpr int BITS = 8 * sizeof(T);
  table.add("min.T", [](T a, T b) { return a < b ? a : b; });
  table.add("max.T", [](T a, T b) { return a > b ? a : b; });
  table.add("mul.hi.T", [](T a, T b) { return T(Wide(a) * b >> BITS); });
  table.add("mad.hi.T", [](T a, T b, u64 c) { return u64(Wide(a) * b >> BITS) + c; });
  // Division by zero gives a value that the manual leaves open, and does not trap.
  table.add("div.T", [](T a, T b) { return b ? T(Wide(a) / b) : T(-1); });
  table.add("rem.T", [](T a, T b) { return b ? T(Wide(a) % b) : T(-1); });
  if constexpr (BITS < 64) {
    table.add("mul.wide.T", [](T a, T b) { return Wide(a) * b; });
    table.add("mad.wide.T", [](T a, T b, u64 c) { return u64(Wide(a) * b) + c; });
  }
  if constexpr (std::is_signed_v<T>) table.add("abs.T", [](T a) { return a < 0 ? -u64(a) : u64(a); });
}

// Element `index` of a register of packed `T`.
template <class T>
s32 element(u32 packed, int index) {
  return T(packed >> 8 * sizeof(T) * index);
}

template <class A, class B>
constexpr auto dp4a = [](u32 a, u32 b, u32 c) {
  auto product = [=](int i) { return element<A>(a, i) * element<B>(b, i); };
  return c + product(0) + product(1) + product(2) + product(3);
};

template <class A, class B, int FIRST_BYTE>
constexpr auto dp2a = [](u32 a, u32 b, u32 c) {
  return c + element<A>(a, 0) * element<B>(b, FIRST_BYTE) + element<A>(a, 1) * element<B>(b, FIRST_BYTE + 1);
};

template <class B>
void add_dot_product_rows(Table table) {
  table.add("dp4a.s32.T", dp4a<s8, B>);
  table.add("dp4a.u32.T", dp4a<u8, B>);
  table.add("dp2a.lo.s32.T", dp2a<s16, B, 0>);
  table.add("dp2a.lo.u32.T", dp2a<u16, B, 0>);
  table.add("dp2a.hi.s32.T", dp2a<s16, B, 2>);
  table.add("dp2a.hi.u32.T", dp2a<u16, B, 2>);
}

}  // namespace

void add_integer_rows(Table table) {
  // The low bits of these do not depend on the width or the sign.
  Table any = table.of("s16|u16|s32|u32|s64|u64");
  any.add("add.T", [](u64 a, u64 b) { return a + b; });
  any.add("sub.T", [](u64 a, u64 b) { return a - b; });
  table.add("neg.s16|s32|s64", [](u64 a) { return -a; });
  table.add("mul.lo.s16|u16|s32|u32", [](u32 a, u32 b) { return u64(a) * b; });
  table.add("mad.lo.s16|u16|s32|u32", [](u32 a, u32 b, u64 c) { return u64(a) * b + c; });
  table.add("mul.lo.s64|u64", [](u64 a, u64 b) { return a * b; });
  table.add("mad.lo.s64|u64", [](u64 a, u64 b, u64 c) { return a * b + c; });
  table.add("add.sat.s32", [](s32 a, s32 b) { return saturate(s64(a) + b); });
  table.add("sub.sat.s32", [](s32 a, s32 b) { return saturate(s64(a) - b); });

  add_typed_rows<s16, s32>(table.of("s16"));
  add_typed_rows<u16, u32>(table.of("u16"));
  add_typed_rows<s32, s64>(table.of("s32"));
  add_typed_rows<u32, u64>(table.of("u32"));
  add_typed_rows<s64, __int128>(table.of("s64"));
  add_typed_rows<u64, unsigned __int128>(table.of("u64"));

  add_dot_product_rows<s8>(table.since(61).of("s32"));
  add_dot_product_rows<u8>(table.since(61).of("u32"));
}
