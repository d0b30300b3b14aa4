// Reads PTX text into a Module. Whatever it does not know is an error.
#include <algorithm>
#include <bit>
#include <map>

#include "instructions/table.h"
#include "machine/global_memory.h"
#include "ptx/names.h"
#include "ptx/tokens.h"

namespace {

using std::string;
using std::string_view;
using Numbers = std::map<string_view, u64>;

u32 round_up(u32 value, u32 step) { return (value + step - 1) / step * step; }

// %r for %r12.
string_view family_of(string_view name) { return name.substr(0, name.find_last_not_of("0123456789") + 1); }

struct Declaration {
  string_view name;
  u32 alignment = 0, element = 0;
  u64 size = 0;  // 0 for `name[]`, which is dynamic shared memory.

  // Appends it to a space that has `used` bytes so far, and returns its offset.
  u32 place(u32& used) const {
    u32 offset = round_up(used, alignment);
    used = offset + size;
    return offset;
  }
};

Declaration read_declaration(Tokens& tokens) {
  Declaration result;
  bool pointer = false;
  while (tokens.peek().starts_with('.')) {
    string_view word = tokens.take();
    if (word == ".align") {
      u32 alignment = tokens.integer();
      if (!pointer) result.alignment = alignment;  // After .ptr it speaks of what is pointed at.
    } else if (word == ".ptr" || (pointer && word == ".global")) {
      pointer = true;
    } else if (!(result.element = type_named(word.substr(1)).bits / 8)) {
      fail(INVALID_PTX, "unknown attribute %s", string(word).c_str());
    }
  }
  result.name = tokens.take();
  if (!result.element) fail(INVALID_PTX, "%s has no type", string(result.name).c_str());
  result.size = result.element;
  result.alignment = std::max(result.alignment, result.element);
  while (tokens.accept("[")) {
    result.size *= tokens.at_number() ? tokens.integer() : 0;
    tokens.expect("]");
  }
  return result;
}

// The bits of a literal in an instruction or variable of this type.
u64 read_literal(Tokens& tokens, Kind kind) {
  bool negative = tokens.accept("-");
  string word(tokens.peek());
  char prefix = word.size() > 2 && word[0] == '0' ? tolower(word[1]) : 0;
  if (prefix != 'f' && prefix != 'd' && word.find('.') == string::npos) {
    return negative ? -tokens.integer() : tokens.integer();
  }
  tokens.take();
  u64 bits = prefix == 'f' || prefix == 'd' ? strtoull(word.c_str() + 2, nullptr, 16)
                                            : std::bit_cast<u64>(strtod(word.c_str(), nullptr));
  if (prefix == 'f' && kind != Kind::f64) return bits ^ u64(negative) << 31;
  double value = prefix == 'f' ? std::bit_cast<float>(u32(bits)) : std::bit_cast<double>(bits);
  if (negative) value = -value;
  return kind == Kind::f32 ? std::bit_cast<u32>(float(value)) : std::bit_cast<u64>(value);
}

// What a module declares outside its kernels.
struct ModuleScope {
  int target = 0;
  Numbers addresses;
  std::vector<Declaration> shared;
};

class KernelReader {
 public:
  KernelReader(Tokens& tokens, const ModuleScope& scope)
      : tokens_(tokens), target_(scope.target), addresses_(scope.addresses), shared_(scope.shared) {}

  Kernel read() {
    kernel_.name = tokens_.take();
    read_parameters();
    while (!tokens_.accept("{")) read_tuning_directive();
    for (int depth = 1; depth;) {
      if (tokens_.accept("{")) ++depth;
      else if (tokens_.accept("}")) --depth;
      else read_statement();
    }
    kernel_.code.emplace_back().flow = Flow::exit;
    kernel_.source.push_back("the kernel's end");
    resolve_branches();
    place_dynamic_shared();
    return std::move(kernel_);
  }

 private:
  void read_parameters() {
    tokens_.expect("(");
    while (!tokens_.accept(")")) {
      tokens_.expect(".param");
      Declaration parameter = read_declaration(tokens_);
      u32 offset = addresses_[parameter.name] = parameter.place(kernel_.parameter_bytes);
      kernel_.parameters.push_back({offset, u32(parameter.size)});
      tokens_.accept(",");
    }
  }

  Dimensions read_dimensions() {
    Dimensions result{u32(tokens_.integer())};
    if (tokens_.accept(",")) result.y = tokens_.integer();
    if (tokens_.accept(",")) result.z = tokens_.integer();
    return result;
  }

  void read_tuning_directive() {
    string_view word = tokens_.take();
    if (word == ".maxntid") kernel_.most_threads = read_dimensions().volume();
    else if (word == ".reqntid") kernel_.required_block = read_dimensions();
    else if (word == ".minnctapersm" || word == ".maxnreg") tokens_.integer();
    else fail(INVALID_PTX, "unknown directive %s", string(word).c_str());
  }

  void read_statement() {
    int line = tokens_.line();
    string_view word = tokens_.take();
    if (tokens_.accept(":")) return read_label(word);
    if (word == ".reg") {
      read_registers();
    } else if (word == ".local") {
      Declaration variable = read_declaration(tokens_);
      addresses_[variable.name] = variable.place(kernel_.local_bytes);
    } else if (word == ".shared") {
      shared_.push_back(read_declaration(tokens_));
    } else if (word == ".pragma") {
      tokens_.take();
    } else if (word.starts_with('.')) {
      fail(INVALID_PTX, "unknown directive %s", string(word).c_str());
    } else {
      read_instruction(word);
      kernel_.source.push_back("line " + std::to_string(line) + ": ");
      kernel_.source.back().append(word.data(), tokens_.peek().data());
    }
    tokens_.expect(";");
  }

  void read_label(string_view name) {
    if (labels_.contains(name)) fail(INVALID_PTX, "the label %s is defined twice", string(name).c_str());
    if (!tokens_.accept(".branchtargets")) {
      labels_[name] = kernel_.code.size();
      return;
    }
    labels_[name] = branch_lists_.size();
    branch_lists_.emplace_back();
    do branch_lists_.back().push_back(tokens_.take());
    while (tokens_.accept(","));
    tokens_.expect(";");
  }

  // Every register holds 64 bits here. Only being a predicate can change what an instruction means.
  void read_registers() {
    string_view type = tokens_.take();
    if (!type_named(type.substr(1)).bits) fail(INVALID_PTX, "unknown type %s", string(type).c_str());
    do {
      string_view name = tokens_.take();
      is_predicate_[name] = type == ".pred";
      if (tokens_.accept("<")) {
        register_families_[name] = tokens_.integer();
        tokens_.expect(">");
      } else {
        registers_[name] = kernel_.registers++;
      }
    } while (tokens_.accept(","));
  }

  void read_instruction(string_view opcode) {
    Instruction in;
    if (opcode == "@") {
      in.guard_negated = tokens_.accept("!");
      in.guard = named(tokens_.take());
      opcode = tokens_.take();
    }
    static_cast<Modifiers&>(in) = modifiers_of(opcode);
    string shape;
    while (tokens_.peek() != ";") {
      if (!shape.empty()) tokens_.expect(",");
      bool is_label = opcode.starts_with("bra") || (opcode.starts_with("brx") && !shape.empty());
      if (is_label) branches_.push_back({kernel_.code.size(), tokens_.take()});
      shape += is_label ? 'l' : read_operand(in, shape);
    }
    const Row& row = find_row(opcode, shape, target_);
    in.execute = row.execute;
    in.flow = row.flow;
    kernel_.has_barrier |= in.flow == Flow::barrier;
    kernel_.code.push_back(in);
  }

  // Returns the operand's letter, as `Row::shapes` has them.
  char read_operand(Instruction& in, const string& earlier) {
    if (tokens_.accept("{")) {
      char width = '0';
      do read_value(in), ++width;
      while (tokens_.accept(","));
      tokens_.expect("}");
      return width;
    }
    if (tokens_.accept("[")) {
      read_value(in);
      if (tokens_.accept("+")) in.offsets[earlier.find('m') != string::npos] = tokens_.integer();
      tokens_.expect("]");
      return 'm';
    }
    bool negated = tokens_.accept("!");
    in.source_negated |= negated;
    read_value(in);
    if (!tokens_.accept("|")) return negated ? 'n' : 'r';
    in.second_result = named(tokens_.take());
    return 'p';
  }

  void read_value(Instruction& in) {
    if (in.count == Instruction::MOST_OPERANDS) fail(INVALID_PTX, "too many operands");
    Kind source = (in.types[1].bits ? in.types[1] : in.types[0]).kind;
    string_view name = tokens_.peek();
    in.ends_in_predicate = is_predicate_[is_predicate_.contains(name) ? name : family_of(name)];
    in.operands[in.count++] =
        tokens_.at_number() ? constant(read_literal(tokens_, source)) : named(tokens_.take());
  }

  Register constant(u64 value) {
    auto [entry, is_new] = constants_.try_emplace(value, kernel_.registers);
    if (is_new) kernel_.constants.push_back({kernel_.registers++, value});
    return entry->second;
  }

  Register named(string_view name) {
    if (auto known = registers_.find(name); known != registers_.end()) return known->second;
    return registers_[name] = first_use(name);
  }

  Register first_use(string_view name) {
    if (name == "_") return SINK;
    if (name == "WARP_SZ") return constant(32);
    if (addresses_.contains(name)) return constant(addresses_[name]);
    if (auto value = special_register(name)) {
      kernel_.specials.push_back({kernel_.registers, value});
      return kernel_.registers++;
    }
    // A kernel has room only for the shared variables that it uses.
    for (const Declaration& variable : shared_) {
      if (variable.name != name) continue;
      if (variable.size) return constant(variable.place(kernel_.shared_bytes));
      dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
      if (dynamic_shared_ == SINK) dynamic_shared_ = kernel_.registers++;
      return dynamic_shared_;
    }
    string_view family = family_of(name);
    u64 number = atoi(string(name.substr(family.size())).c_str());
    if (number >= register_families_[family]) fail(INVALID_PTX, "unknown name %s", string(name).c_str());
    return kernel_.registers++;
  }

  u32 label(string_view name) {
    if (!labels_.contains(name)) fail(INVALID_PTX, "unknown label %s", string(name).c_str());
    return labels_[name];
  }

  void resolve_branches() {
    for (auto [index, name] : branches_) kernel_.code[index].target = label(name);
    for (const auto& names : branch_lists_) {
      auto& targets = kernel_.branch_lists.emplace_back();
      for (string_view name : names) targets.push_back(label(name));
    }
  }

  void place_dynamic_shared() {
    kernel_.dynamic_shared_offset = round_up(kernel_.shared_bytes, dynamic_alignment_);
    if (dynamic_shared_ != SINK) kernel_.constants.push_back({dynamic_shared_, kernel_.dynamic_shared_offset});
  }

  Tokens& tokens_;
  int target_;
  Kernel kernel_;
  Numbers addresses_, registers_, register_families_, is_predicate_, labels_;
  std::map<u64, Register> constants_;
  std::vector<Declaration> shared_;
  Register dynamic_shared_ = SINK;
  u32 dynamic_alignment_ = 1;
  std::vector<std::pair<size_t, string_view>> branches_;
  std::vector<std::vector<string_view>> branch_lists_;
};

void read_variable(Tokens& tokens, int device, Module& module, ModuleScope& scope) {
  Declaration variable = read_declaration(tokens);
  const Allocation& memory = allocate(Memory::device, variable.size, device);
  module.variables.push_back({string(variable.name), memory.address, variable.size});
  scope.addresses[variable.name] = memory.address;
  memset(memory.bytes, 0, variable.size);
  if (tokens.accept("=")) {
    bool list = tokens.accept("{");
    u64 offset = 0;
    do {
      if (offset == variable.size) fail(INVALID_PTX, "too many values for %s", string(variable.name).c_str());
      u64 value = read_literal(tokens, variable.element == 4 ? Kind::f32 : Kind::f64);
      memcpy(memory.bytes + offset, &value, variable.element);
      offset += variable.element;
    } while (tokens.accept(","));
    if (list) tokens.expect("}");
  }
  tokens.expect(";");
}

void read_directive(Tokens& tokens, int device, Module& module, ModuleScope& scope) {
  string word(tokens.take());
  if (word == ".visible" || word == ".extern" || word == ".weak") return;
  if (word == ".version") {
    tokens.take();
  } else if (word == ".address_size") {
    tokens.expect("64");
  } else if (word == ".target") {
    string name(tokens.take());
    if (sscanf(name.c_str(), "sm_%d", &module.target) != 1) fail(INVALID_PTX, "unknown target %s", name.c_str());
    scope.target = module.target;
  } else if (word == ".global" || word == ".const") {
    read_variable(tokens, device, module, scope);
  } else if (word == ".shared") {
    scope.shared.push_back(read_declaration(tokens));
    tokens.expect(";");
  } else if (word == ".entry") {
    module.kernels.push_back(KernelReader(tokens, scope).read());
  } else {
    fail(INVALID_PTX, "unknown directive %s", word.c_str());
  }
}

}  // namespace

void read_module(const char* ptx, int device, Module& module) {
  Tokens tokens(ptx);
  ModuleScope scope;
  try {
    while (!tokens.peek().empty()) read_directive(tokens, device, module, scope);
  } catch (const Fault& fault) {
    fail(fault.status, "%s, at line %d of the PTX", fault.message, tokens.line());
  }
}
