// The float formats. Arithmetic is done in double, which holds every value of each, and is rounded once.
#pragma once

#include "ptx/instruction.h"

double decode(Kind format, u64 bits);
u64 encode(Kind format, double value, Rounding rounding = Rounding::nearest_even);

// An inexact result, moved to the neighbour whose last bit is odd. `error` is the true value less `nearest`.
// Rounding that to a narrower format, in any direction, gives what rounding the true value would.
double round_to_odd(double nearest, double error);

// A source and a result of an instruction, with what .ftz, .sat, .relu and .satfinite do to them.
double read_float(const Modifiers& modifiers, Kind format, u64 bits);
u64 write_float(const Modifiers& modifiers, Kind format, double value);
