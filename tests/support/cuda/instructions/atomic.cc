// atom, and red, which is atom without a result.
#include "instructions/formats.h"
#include "instructions/table.h"

namespace {

using Update = u64 (*)(const Instruction&, u64 old, u64 b, u64 c);

template <Update UPDATE, bool HAS_RESULT>
void update(const Instruction& in, Warp& warp) {
  const Register* sources = in.operands + HAS_RESULT;
  u32 size = in.types[0].bits * in.types[0].count / 8;
  u8* places[LANES];
  warp.locate(in, in.space, sources[0], in.offsets[0], size, Access::atomic, places);
  for (u32 lane : Each{warp.active}) {
    u64 old = 0;
    memcpy(&old, places[lane], size);
    u64 result = UPDATE(in, old, warp[sources[1]][lane], warp[sources[2]][lane]);
    memcpy(places[lane], &result, size);
    if (HAS_RESULT) warp[in.operands[0]][lane] = old;
  }
}

bool less(const Instruction& in, u64 a, u64 b) {
  s64 left = extend(a, in.types[0]), right = extend(b, in.types[0]);
  return in.types[0].is_signed() ? left < right : u64(left) < u64(right);
}

u64 plus(const Instruction&, u64 old, u64 b, u64) { return old + b; }
u64 both(const Instruction&, u64 old, u64 b, u64) { return old & b; }
u64 either(const Instruction&, u64 old, u64 b, u64) { return old | b; }
u64 toggle(const Instruction&, u64 old, u64 b, u64) { return old ^ b; }
u64 least(const Instruction& in, u64 old, u64 b, u64) { return less(in, b, old) ? b : old; }
u64 greatest(const Instruction& in, u64 old, u64 b, u64) { return less(in, old, b) ? b : old; }
u64 increment(const Instruction&, u64 old, u64 b, u64) { return old >= u32(b) ? 0 : old + 1; }
u64 decrement(const Instruction&, u64 old, u64 b, u64) { return old == 0 || old > u32(b) ? b : old - 1; }
u64 exchange(const Instruction&, u64, u64 b, u64) { return b; }

u64 compare_and_swap(const Instruction& in, u64 old, u64 b, u64 c) {
  return s64(old) == extend(b, in.types[0]) ? c : old;
}

u64 plus_floats(const Instruction& in, u64 old, u64 b, u64) {
  Type type = in.types[0];
  Modifiers rules;
  rules.ftz = type.kind == Kind::f32 && in.space != Space::shared;
  u64 result = 0;
  for (int shift = 0; shift < type.count * type.bits; shift += type.bits) {
    double sum = read_float(rules, type.kind, old >> shift) + read_float(rules, type.kind, b >> shift);
    result |= write_float(rules, type.kind, sum) << shift;
  }
  return result;
}

// The scope may stand before the state space, or after it.
#define ATOMIC(operation) \
  "atom|red.relaxed|acquire|release|acq_rel?.cta|gpu|sys?.global|shared?.cta|gpu|sys?." operation

template <Update UPDATE>
void add_both(Table table, const char* pattern) {
  table.add(pattern, "rmr", update<UPDATE, true>);
  table.add(pattern, "mr", update<UPDATE, false>);
}

}  // namespace

void add_atomic_rows(Table table) {
  add_both<plus>(table, ATOMIC("add.u32|s32|u64"));
  add_both<least>(table, ATOMIC("min.u32|s32|u64|s64"));
  add_both<greatest>(table, ATOMIC("max.u32|s32|u64|s64"));
  add_both<both>(table, ATOMIC("and.b32|b64"));
  add_both<either>(table, ATOMIC("or.b32|b64"));
  add_both<toggle>(table, ATOMIC("xor.b32|b64"));
  add_both<increment>(table, ATOMIC("inc.u32"));
  add_both<decrement>(table, ATOMIC("dec.u32"));
  add_both<plus_floats>(table, ATOMIC("add.f32|f64"));
  add_both<plus_floats>(table.since(60), ATOMIC("add.noftz.f16x2"));
  add_both<plus_floats>(table.since(70), ATOMIC("add.noftz.f16"));
  add_both<plus_floats>(table.since(90), ATOMIC("add.noftz.bf16|bf16x2"));
  table.add(ATOMIC("exch.b32|b64"), "rmr", update<exchange, true>);
  table.add(ATOMIC("cas.b32|b64"), "rmrr", update<compare_and_swap, true>);
  table.since(70).add(ATOMIC("cas.b16"), "rmrr", update<compare_and_swap, true>);
}
