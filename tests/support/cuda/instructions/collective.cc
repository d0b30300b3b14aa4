// Exchanges within a warp: shfl, vote and redux. None of them orders memory.
#include "instructions/table.h"

namespace {

Mask members_of(const Instruction& in, Warp& warp, u32 lane) {
  return warp[in.operands[in.count - 1]][lane] & warp.active;
}

enum class Shuffle { up, down, butterfly, index };

// Operand c holds a clamp in bits 0 to 4, and in bits 8 to 12 a mask that cuts the warp into segments.
template <Shuffle MODE>
void shuffle(const Instruction& in, Warp& warp) {
  Values results{}, in_range{};
  for (int lane : Each{warp.active}) {
    int b = warp[in.operands[2]][lane] & 31, c = warp[in.operands[3]][lane];
    int segment = c >> 8 & 31, first = lane & segment, bound = first | (c & 31 & ~segment);
    int source = MODE == Shuffle::up          ? lane - b
                 : MODE == Shuffle::down      ? lane + b
                 : MODE == Shuffle::butterfly ? lane ^ b
                                              : first | (b & ~segment);
    in_range[lane] = MODE == Shuffle::up ? source >= bound : source <= bound;
    if (!in_range[lane]) source = lane;
    // What comes from a lane that takes no part is undefined.
    results[lane] = members_of(in, warp, lane) >> source & 1 ? warp[in.operands[1]][source] : s8(POISON);
  }
  warp.write(in.operands[0], results);
  warp.write(in.second_result, in_range);
}

// The lambda takes the members that voted yes, and all the members.
template <class Count>
Handler vote(Count) {
  return [](const Instruction& in, Warp& warp) {
    Mask yes = warp.lanes_where(in.operands[1]);
    if (in.source_negated) yes = ~yes;
    for (u32 lane : Each{warp.active}) {
      Mask members = members_of(in, warp, lane);
      warp[in.operands[0]][lane] = Count{}(yes & members, members);
    }
  };
}

template <class Combine>
Handler reduce(Combine) {
  return [](const Instruction& in, Warp& warp) {
    const Values& values = warp[in.operands[1]];
    Values results{};
    for (u32 lane : Each{warp.active}) {
      s64 total = extend(values[lane], in.types[0]);
      for (u32 other : Each{members_of(in, warp, lane) & ~(1u << lane)}) {
        total = Combine{}(total, extend(values[other], in.types[0]));
      }
      results[lane] = total;
    }
    warp.write(in.operands[0], results);
  };
}

}  // namespace

void add_collective_rows(Table table) {
  table.add("activemask.b32", "r", [](const Instruction& in, Warp& warp) {
    for (u32 lane : Each{warp.active}) warp[in.operands[0]][lane] = warp.active;
  });

  table = table.with(Flow::members);
  table.add("shfl.sync.up.b32", "rrrrr prrrr", shuffle<Shuffle::up>);
  table.add("shfl.sync.down.b32", "rrrrr prrrr", shuffle<Shuffle::down>);
  table.add("shfl.sync.bfly.b32", "rrrrr prrrr", shuffle<Shuffle::butterfly>);
  table.add("shfl.sync.idx.b32", "rrrrr prrrr", shuffle<Shuffle::index>);

  table.add("vote.sync.all.pred", "rrr rnr", vote([](Mask yes, Mask all) { return yes == all; }));
  table.add("vote.sync.any.pred", "rrr rnr", vote([](Mask yes, Mask) { return yes != 0; }));
  table.add("vote.sync.uni.pred", "rrr rnr", vote([](Mask yes, Mask all) { return !yes || yes == all; }));
  table.add("vote.sync.ballot.b32", "rrr rnr", vote([](Mask yes, Mask) { return yes; }));

  table = table.since(80);
  table.add("redux.sync.add.u32|s32", "rrr", reduce([](s64 a, s64 b) { return a + b; }));
  table.add("redux.sync.min.u32|s32", "rrr", reduce([](s64 a, s64 b) { return a < b ? a : b; }));
  table.add("redux.sync.max.u32|s32", "rrr", reduce([](s64 a, s64 b) { return a > b ? a : b; }));
  table.add("redux.sync.and.b32", "rrr", reduce([](s64 a, s64 b) { return a & b; }));
  table.add("redux.sync.or.b32", "rrr", reduce([](s64 a, s64 b) { return a | b; }));
  table.add("redux.sync.xor.b32", "rrr", reduce([](s64 a, s64 b) { return a ^ b; }));
}
