// Loads, stores and address conversions.
#include "instructions/table.h"

namespace {

constexpr u32 WIDEST_ACCESS = 16;

template <class T>
u32 access_size(const Instruction& in) {
  if (in.count != in.vector + 1 || sizeof(T) * in.vector > WIDEST_ACCESS) {
    fail(INVALID_PTX, "the vector does not fit the instruction");
  }
  return sizeof(T) * in.vector;
}

template <class T>
void load(const Instruction& in, Warp& warp) {
  u8* places[LANES];
  warp.locate(in, in.space, in.operands[in.vector], in.offsets[0], access_size<T>(in), Access::read, places);
  for (u32 index = 0; index < in.vector; ++index) {
    Values scratch;
    Values& results = warp.active == ALL_LANES ? warp[in.operands[index]] : scratch;
#pragma GCC unroll 8
    for (u32 lane = 0; lane < LANES; ++lane) results[lane] = reinterpret_cast<const T*>(places[lane])[index];
    if (&results == &scratch) warp.write(in.operands[index], scratch);
  }
}

template <class T>
void store(const Instruction& in, Warp& warp) {
  u8* places[LANES];
  warp.locate(in, in.space, in.operands[0], in.offsets[0], access_size<T>(in), Access::write, places);
  for (u32 index = 0; index < in.vector; ++index) {
    if (in.operands[1 + index] == SINK) continue;
    const Values& values = warp[in.operands[1 + index]];
    for (u32 lane : Each{warp.active}) reinterpret_cast<T*>(places[lane])[index] = values[lane];
  }
}

// One thread runs at a time and there are no caches, so orderings and cache hints change nothing.
template <class T>
void add_typed_rows(Table table) {
  const char *loads = "rm 1m 2m 4m", *stores = "mr m1 m2 m4";
  table.add("ld.weak|volatile?.global|shared|shared::cta|local|const|param|param::entry?.ca|cg|cs|lu|cv?.v2|v4?.T",
            loads, load<T>);
  table.add("ld|ldu.global.ca|cg|cs?.nc?.v2|v4?.T", loads, load<T>);
  table.add("st.weak|volatile?.global|shared|shared::cta|local?.wb|cg|cs|wt?.v2|v4?.T", stores, store<T>);
  table.since(70).add("ld.relaxed|acquire.cta|gpu|sys.global|shared?.v2|v4?.T", loads, load<T>);
  table.since(70).add("st.relaxed|release.cta|gpu|sys.global|shared?.v2|v4?.T", stores, store<T>);
  table.since(75).add("ld.global.nc?.L1::no_allocate|L1::evict_first|L1::evict_last?.L2::64B|L2::128B?.v2|v4?.T",
                      loads, load<T>);
}

}  // namespace

void add_memory_rows(Table table) {
  add_typed_rows<u8>(table.of("b8|u8"));
  add_typed_rows<s8>(table.of("s8"));
  add_typed_rows<u16>(table.of("b16|u16"));
  add_typed_rows<s16>(table.of("s16"));
  add_typed_rows<u32>(table.of("b32|u32|f32"));
  add_typed_rows<s32>(table.of("s32"));
  add_typed_rows<u64>(table.of("b64|u64|s64|f64"));

  table.add("cvta.to?.global|const.u64", [](u64 a) { return a; });
  table.add("cvta.shared|shared::cta.u64", [](u32 a) { return SHARED_WINDOW + a; });
  table.add("cvta.local.u64", [](u32 a) { return LOCAL_WINDOW + a; });
  table.add("cvta.to.shared|shared::cta.u64", [](u64 a) { return a - SHARED_WINDOW; });
  table.add("cvta.to.local.u64", [](u64 a) { return a - LOCAL_WINDOW; });

  Handler nothing = [](const Instruction&, Warp&) {};
  table.add("prefetch.global?.L1|L2", "m", nothing);
  table.add("membar.cta|gl|sys", "", nothing);
  table.since(70).add("fence.sc|acq_rel?.cta|gpu|sys", "", nothing);
}
