// cvt, in all its forms.
#include <algorithm>
#include <cmath>

#include "instructions/formats.h"
#include "instructions/table.h"

namespace {

using s128 = __int128;

s128 integer_value(u64 bits, Type type) {
  return type.is_signed() ? s128(extend(bits, type)) : s128(u64(extend(bits, type)));
}

u64 saturate(s128 value, Type type) {
  s128 limit = s128(1) << (type.bits - type.is_signed());
  return std::clamp<s128>(value, type.is_signed() ? -limit : 0, limit - 1);
}

// The register may be wider than the result's type, and is then filled as that type extends.
void resize_integer(const Instruction& in, Warp& warp) {
  const Values& source = warp[in.operands[1]];
  Values result;
  for (u32 lane = 0; lane < LANES; ++lane) result[lane] = extend(extend(source[lane], in.types[1]), in.types[0]);
  warp.write(in.operands[0], result);
}

u64 saturate_integer(const Instruction& in, u64 a, u64, u64) {
  return saturate(integer_value(a, in.types[1]), in.types[0]);
}

double whole_number(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::zero: return std::trunc(value);
    case Rounding::down: return std::floor(value);
    case Rounding::up: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

// In cvt, .ftz speaks only of f32.
Modifiers for_type(Modifiers modifiers, Type type) {
  modifiers.ftz &= type.kind == Kind::f32;
  return modifiers;
}

double float_source(const Instruction& in, u64 bits) {
  double value = read_float(for_type(in, in.types[1]), in.types[1].kind, bits);
  return in.integral ? whole_number(value, in.rounding) : value;
}

u64 float_to_integer(const Instruction& in, u64 a, u64, u64) {
  double value = float_source(in, a);
  Type type = in.types[0];
  // A NaN gives 0, except from f64 or to 64 bits, where it gives the top bit.
  if (std::isnan(value)) return in.types[1].bits == 64 || type.bits == 64 ? extend(u64(1) << (type.bits - 1), type) : 0;
  return saturate(s128(std::clamp(value, -0x1p65, 0x1p65)), type);
}

u64 integer_to_float(const Instruction& in, u64 a, u64, u64) {
  s128 exact = integer_value(a, in.types[1]);
  double nearest = double(exact);
  Kind format = in.types[0].kind;
  return write_float(in, format, format == Kind::f64 ? nearest : round_to_odd(nearest, double(exact - s128(nearest))));
}

u64 float_to_float(const Instruction& in, u64 a, u64, u64) {
  return write_float(for_type(in, in.types[0]), in.types[0].kind, float_source(in, a));
}

// The first source goes to the upper half.
u64 floats_to_pair(const Instruction& in, u64 a, u64 b, u64) {
  return float_to_float(in, a, 0, 0) << 16 | float_to_float(in, b, 0, 0);
}

// From the top: the low bits of c, then a, then b.
u64 pack_integers(const Instruction& in, u64 a, u64 b, u64 c) {
  Type type = in.types[0];
  auto field = [&](u64 bits) { return saturate(s32(bits), type) & ((u64(1) << type.bits) - 1); };
  return (c << type.bits | field(a)) << type.bits | field(b);
}

}  // namespace

void add_conversion_rows(Table table) {
  // The commonest, in the form that is vectorised.
  table.add("cvt.u64.u32", [](u32 a) { return a; });
  table.add("cvt.s64.s32", [](s32 a) { return a; });
  table.add("cvt.rn.f32.s32", [](s32 a) { return float(a); });
  table.add("cvt.f32.f16", [](u16 a) { return widen_f16(a); });

  Table integers = table.of("s8|s16|s32|s64|u8|u16|u32|u64");
  integers.add("cvt.T.T", "rr", resize_integer);
  integers.add("cvt.sat.T.T", "rr", each_lane<saturate_integer>);
  integers.add("cvt.rni|rzi|rmi|rpi.ftz?.sat?.T.f16|f32|f64", "rr", each_lane<float_to_integer>);
  integers.add("cvt.rn|rz|rm|rp.ftz?.sat?.f16|f32.T", "rr", each_lane<integer_to_float>);
  integers.add("cvt.rn.sat?.f64.T", "rr", each_lane<integer_to_float>);
  integers.since(90).add("cvt.rni|rzi|rmi|rpi.T.bf16", "rr", each_lane<float_to_integer>);
  integers.since(90).add("cvt.rn|rz|rm|rp.bf16.T", "rr", each_lane<integer_to_float>);

  Handler floats = each_lane<float_to_float>;
  for (const char* type : {"f16", "f32", "f64"}) table.of(type).add("cvt.rni|rzi|rmi|rpi?.ftz?.sat?.T.T", "rr", floats);
  table.add("cvt.ftz?.sat?.f32|f64.f16|f32", "rr", floats);
  table.add("cvt.rn|rz|rm|rp.ftz?.sat?.f16.f32|f64", "rr", floats);
  table.add("cvt.rn|rz|rm|rp.ftz?.sat?.f32.f64", "rr", floats);
  table.since(75).add("cvt.rn|rz.satfinite.f16.f32", "rr", floats);
  table.since(80).add("cvt.rn|rz.relu?.satfinite?.f16|bf16.f32", "rr", floats);
  table.since(80).add("cvt.rn|rz.relu?.satfinite?.f16x2|bf16x2.f32", "rrr", each_lane<floats_to_pair>);
  table.since(80).add("cvt.f32.bf16", "rr", floats);
  table.since(80).add("cvt.rna.satfinite?.tf32.f32", "rr", floats);
  table.since(90).add("cvt.rn|rz.satfinite?.relu?.tf32.f32", "rr", floats);
  table.since(90).add("cvt.rn|rz|rm|rp.bf16.f16|f32|f64", "rr", floats);
  table.since(90).add("cvt.rn|rz|rm|rp?.ftz?.f16|f32|f64.bf16", "rr", floats);
  table.since(90).add("cvt.rni|rzi|rmi|rpi.bf16.bf16", "rr", floats);

  table.since(72).add("cvt.pack.sat.s16|u16.s32", "rrr", each_lane<pack_integers>);
  table.since(72).add("cvt.pack.sat.s8|u8.s32.b32", "rrrr", each_lane<pack_integers>);
  table.since(75).add("cvt.pack.sat.s4|u4|s2|u2.s32.b32", "rrrr", each_lane<pack_integers>);
}
