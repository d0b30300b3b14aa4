#include "ptx/names.h"

namespace {

template <class Value>
struct Named {
  std::string_view name;
  Value value;
};

template <class Value, size_t N>
bool look_up(const Named<Value> (&table)[N], std::string_view name, Value& result) {
  for (const auto& entry : table) {
    if (entry.name != name) continue;
    result = entry.value;
    return true;
  }
  return false;
}

using enum Kind;
constexpr Named<Type> TYPES[] = {
    {"b8", {bits, 8}},      {"b16", {bits, 16}},      {"b32", {bits, 32}},      {"b64", {bits, 64}},
    {"u8", {unsigned_, 8}}, {"u16", {unsigned_, 16}}, {"u32", {unsigned_, 32}}, {"u64", {unsigned_, 64}},
    {"s8", {signed_, 8}},   {"s16", {signed_, 16}},   {"s32", {signed_, 32}},   {"s64", {signed_, 64}},
    {"u2", {unsigned_, 2}}, {"u4", {unsigned_, 4}},   {"s2", {signed_, 2}},     {"s4", {signed_, 4}},
    {"f16", {f16, 16}},     {"f16x2", {f16, 16, 2}},  {"bf16", {bf16, 16}},     {"bf16x2", {bf16, 16, 2}},
    {"tf32", {tf32, 32}},   {"f32", {f32, 32}},       {"f64", {f64, 64}},       {"pred", {bits, 1}},
};

constexpr Named<Space> SPACES[] = {
    {"global", Space::global}, {"const", Space::constant}, {"local", Space::local},
    {"shared", Space::shared}, {"shared::cta", Space::shared},
    {"param", Space::param},   {"param::entry", Space::param},
};

constexpr Named<Rounding> ROUNDINGS[] = {
    {"rn", Rounding::nearest_even}, {"rna", Rounding::nearest_away},
    {"rz", Rounding::zero}, {"rm", Rounding::down}, {"rp", Rounding::up},
};

constexpr Named<Rounding> INTEGRAL_ROUNDINGS[] = {
    {"rni", Rounding::nearest_even}, {"rzi", Rounding::zero}, {"rmi", Rounding::down}, {"rpi", Rounding::up},
};

constexpr Named<u8> COMPARISONS[] = {
    {"eq", EQUAL},           {"equ", EQUAL | UNORDERED},
    {"ne", LESS | GREATER},  {"neu", LESS | GREATER | UNORDERED},
    {"lt", LESS},            {"ltu", LESS | UNORDERED},            {"lo", LESS},
    {"le", LESS | EQUAL},    {"leu", LESS | EQUAL | UNORDERED},    {"ls", LESS | EQUAL},
    {"gt", GREATER},         {"gtu", GREATER | UNORDERED},         {"hi", GREATER},
    {"ge", GREATER | EQUAL}, {"geu", GREATER | EQUAL | UNORDERED}, {"hs", GREATER | EQUAL},
    {"nan", UNORDERED},      {"num", LESS | EQUAL | GREATER},
};

constexpr Named<Logic> LOGIC[] = {{"and", Logic::and_}, {"or", Logic::or_}, {"xor", Logic::xor_}};
constexpr Named<u8> VECTORS[] = {{"v2", 2}, {"v4", 4}, {"x2", 2}, {"x4", 4}};

constexpr Named<bool Modifiers::*> FLAGS[] = {
    {"ftz", &Modifiers::ftz},   {"sat", &Modifiers::sat}, {"satfinite", &Modifiers::satfinite},
    {"relu", &Modifiers::relu}, {"NaN", &Modifiers::nan}, {"nc", &Modifiers::nc},
    {"trans", &Modifiers::trans},
};

#define SPECIAL(name, expression) {name, [](const Position& at) -> u32 { return expression; }}
#define SPECIAL_XYZ(name, field) \
  SPECIAL(name ".x", at.field.x), SPECIAL(name ".y", at.field.y), SPECIAL(name ".z", at.field.z)

const Named<u32 (*)(const Position&)> SPECIALS[] = {
    SPECIAL_XYZ("%tid", thread),
    SPECIAL_XYZ("%ntid", block_size),
    SPECIAL_XYZ("%ctaid", block),
    SPECIAL_XYZ("%nctaid", grid_size),
    SPECIAL("%laneid", at.lane),
    SPECIAL("%lanemask_eq", 1u << at.lane),
    SPECIAL("%lanemask_lt", (1u << at.lane) - 1),
    SPECIAL("%lanemask_le", (2u << at.lane) - 1),
    SPECIAL("%lanemask_gt", -(2u << at.lane)),
    SPECIAL("%lanemask_ge", -(1u << at.lane)),
};

}  // namespace

Type type_named(std::string_view word) {
  Type type;
  look_up(TYPES, word, type);
  return type;
}

Modifiers modifiers_of(std::string_view opcode) {
  Modifiers result;
  size_t types = 0;
  split_off(opcode, '.');
  while (!opcode.empty()) {
    std::string_view word = split_off(opcode, '.');
    bool Modifiers::*flag;
    if (types < std::size(result.types) && look_up(TYPES, word, result.types[types])) ++types;
    if (look_up(FLAGS, word, flag)) result.*flag = true;
    if (look_up(INTEGRAL_ROUNDINGS, word, result.rounding)) result.integral = true;
    look_up(ROUNDINGS, word, result.rounding);
    look_up(SPACES, word, result.space);
    look_up(COMPARISONS, word, result.comparison);
    look_up(LOGIC, word, result.logic);
    look_up(VECTORS, word, result.vector);
  }
  return result;
}

decltype(Kernel::Special::value) special_register(std::string_view name) {
  decltype(Kernel::Special::value) value = nullptr;
  look_up(SPECIALS, name, value);
  return value;
}
