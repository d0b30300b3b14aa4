#include "instructions/formats.h"

#include <bit>
#include <cmath>

namespace {

struct Layout {
  int exponent_bits, fraction_bits, padding_bits;

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  u64 sign() const { return u64(1) << (exponent_bits + fraction_bits); }
  u64 infinity() const { return sign() - (u64(1) << fraction_bits); }
};

Layout layout_of(Kind format) {
  switch (format) {
    case Kind::f16: return {5, 10, 0};
    case Kind::bf16: return {8, 7, 0};
    case Kind::tf32: return {8, 10, 13};
    case Kind::f32: return {8, 23, 0};
    default: return {11, 52, 0};
  }
}

u64 flush_subnormal(Kind format, u64 bits) {
  Layout layout = layout_of(format);
  return bits & layout.infinity() ? bits : bits & layout.sign();
}

}  // namespace

double decode(Kind format, u64 bits) {
  switch (format) {
    case Kind::f16: return widen_f16(bits);
    case Kind::bf16: return std::bit_cast<float>(u32(bits) << 16);
    case Kind::tf32: return std::bit_cast<float>(u32(bits) >> 13 << 13);
    case Kind::f32: return std::bit_cast<float>(u32(bits));
    default: return std::bit_cast<double>(bits);
  }
}

u64 encode(Kind format, double value, Rounding rounding) {
  u64 bits = std::bit_cast<u64>(value);
  if (format == Kind::f64) return bits;
  Layout layout = layout_of(format);
  if (std::isnan(value)) return (layout.sign() - 1) << layout.padding_bits;
  bool negative = bits >> 63;
  bool outward = rounding == (negative ? Rounding::down : Rounding::up);
  bool nearest = rounding == Rounding::nearest_even || rounding == Rounding::nearest_away;

  int exponent = int(bits >> 52 & 2047) - 1023;
  u64 significand = (bits & ((u64(1) << 52) - 1)) | u64(exponent > -1023) << 52;
  int kept_exponent = std::max(exponent, layout.least_exponent());
  int dropped_bits = std::min(52 - layout.fraction_bits + kept_exponent - exponent, 63);
  u64 kept = significand >> dropped_bits, dropped = significand - (kept << dropped_bits);
  u64 half = u64(1) << (dropped_bits - 1);
  if (!nearest) kept += outward && dropped;
  else kept += dropped > half || (dropped == half && (kept & 1 || rounding == Rounding::nearest_away));

  // The leading bit of `kept`, and any carry, add to the exponent.
  u64 magnitude = (u64(kept_exponent - layout.least_exponent()) << layout.fraction_bits) + kept;
  if (magnitude >= layout.infinity()) magnitude = layout.infinity() - !(nearest || outward || std::isinf(value));
  return (magnitude | (negative ? layout.sign() : 0)) << layout.padding_bits;
}

double round_to_odd(double nearest, double error) {
  if (error == 0 || !std::isfinite(nearest) || std::isnan(error) || std::bit_cast<u64>(nearest) & 1) return nearest;
  return std::nextafter(nearest, error > 0 ? INFINITY : -INFINITY);
}

double read_float(const Modifiers& modifiers, Kind format, u64 bits) {
  return decode(format, modifiers.ftz ? flush_subnormal(format, bits) : bits);
}

u64 write_float(const Modifiers& modifiers, Kind format, double value) {
  if (modifiers.sat) value = value > 0 ? std::fmin(value, 1) : 0;
  if (modifiers.relu && value <= 0) value = 0;
  u64 bits = encode(format, value, modifiers.rounding);
  if (modifiers.satfinite && std::isinf(decode(format, bits))) bits -= u64(1) << layout_of(format).padding_bits;
  return modifiers.ftz ? flush_subnormal(format, bits) : bits;
}
