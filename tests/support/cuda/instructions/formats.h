// The float formats. Arithmetic is done in double, which holds every value of each, and is rounded once.
#pragma once

#include <bit>

#include "ptx/instruction.h"

// Without branches, so that loops of it are vectorised.
inline float widen_f16(u16 bits) {
  u32 magnitude = bits & 0x7FFF, rebiased = (magnitude << 13) + (112 << 23);
  u32 subnormal = std::bit_cast<u32>(float(s32(magnitude)) * 0x1p-24f);
  u32 widened = magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? rebiased : rebiased | 0x7F800000;
  return std::bit_cast<float>(widened | u32(bits >> 15) << 31);
}

double decode(Kind format, u64 bits);
u64 encode(Kind format, double value, Rounding rounding = Rounding::nearest_even);

// An inexact result, moved to the neighbour whose last bit is odd. `error` is the true value less `nearest`.
// Rounding that to a narrower format, in any direction, gives what rounding the true value would.
double round_to_odd(double nearest, double error);

// A source and a result of an instruction, with what .ftz, .sat, .relu and .satfinite do to them.
double read_float(const Modifiers& modifiers, Kind format, u64 bits);
u64 write_float(const Modifiers& modifiers, Kind format, double value);
