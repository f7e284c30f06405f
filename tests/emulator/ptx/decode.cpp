#include "emulator/ptx/decode.hpp"

#include <string>
#include <utility>

#include "emulator/instructions/instructions.hpp"
#include "emulator/ptx/reconvergence.hpp"
#include "emulator/ptx/symbols.hpp"

namespace emulator {
namespace {

/// Where `ret` leads. No label of PTX can have this name.
constexpr std::string_view end_of_function = "end of function";
constexpr int deepest_call = 32;

/// Calls `take_item` for each item of a list in parentheses, if one comes next.
template <class TakeItem>
void take_list(tokens& text, TakeItem take_item) {
  if (!text.take_if("(")) return;
  for (; !text.take_if(")"); text.take_if(",")) take_item();
}

class decoder {
 public:
  decoder(kernel& made, ptx_module& source) : kernel_(made), module_(source), names_(made, source) {}

  void take_kernel(tokens text) {
    while (text.take() != kernel_.name) {
    }
    names_.open_scope();
    take_list(text, [&] { names_.add_variable(take_declaration(text)); });
    take_body(text);
    names_.close_scope();
    kernel_.code.emplace_back().kind = flow::exit;
  }

 private:
  /// A call is decoded as a copy of the function, whose result and parameters are the caller's variables.
  void take_function(tokens text, std::string_view name, const std::vector<register_id>& arguments) {
    if (++depth_ > deepest_call) fail("unknown form of call: a recursive one");
    names_.open_scope();
    std::size_t bound = 0;
    const auto bind = [&] { names_.add_alias(take_declaration(text).name, arguments.at(bound++)); };
    while (text.take() != ".func") {
    }
    take_list(text, bind);
    text.expect(name);
    take_list(text, bind);
    take_body(text);
    names_.close_scope();
    --depth_;
  }

  void take_body(tokens& text) {
    while (!text.take_if("{")) take_launch_bound(text);
    take_scope(text);
    names_.add_label(end_of_function);
  }

  void take_launch_bound(tokens& text) {
    const std::string_view word = text.take();
    std::uint64_t product = 1;
    for (; text.is_at_number(); text.take_if(",")) product *= text.take_number();
    if (word == ".maxntid") {
      kernel_.max_threads = static_cast<std::uint32_t>(product);
    } else if (word != ".minnctapersm" && word != ".maxnreg" && word != ".noreturn") {
      fail("unknown directive ", word);
    }
  }

  /// From after its opening brace.
  void take_scope(tokens& text) {
    names_.open_scope();
    while (!text.take_if("}")) {
      if (text.take_if("{")) {
        take_scope(text);
      } else if (text.peek() == ".pragma") {
        text.skip_past(';');
      } else if (text.peek() == ".loc") {
        text.skip_past('\n');
      } else if (text.peek().starts_with(".reg")) {
        take_registers(text);
      } else if (text.peek().starts_with('.')) {
        take_variable(text);
      } else if (!text.take_if(";")) {
        take_label_or_instruction(text);
      }
    }
    names_.close_scope();
  }

  void take_registers(tokens& text) {
    const std::string_view joined = text.take().substr(std::string_view(".reg").size());
    const std::string_view type_name = joined.empty() ? text.take() : joined;
    const std::optional<data_type> type = data_type::named(type_name.substr(1));
    if (!type) fail("unknown type of register ", type_name);
    for (; !text.take_if(";"); text.take_if(",")) {
      const std::string name(text.take());
      if (text.take_if("<")) {
        const std::uint64_t count = text.take_number();
        for (std::uint64_t i = 0; i < count; ++i) names_.add_register(name + std::to_string(i), *type);
        text.expect(">");
      } else {
        names_.add_register(name, *type);
      }
    }
  }

  void take_variable(tokens& text) {
    declaration declared = take_declaration(text);
    if (declared.home == space::parameter) declared.home = space::local;
    names_.add_variable(declared);
    text.expect(";");
  }

  void take_label_or_instruction(tokens& text) {
    instruction made;
    made.text = text.up_to(';');
    if (text.take_if("@")) {
      made.is_guard_negated = text.take_if("!");
      made.guard = names_.find(text.take());
    }
    const std::string_view word = text.take();
    if (text.take_if(":")) return names_.add_label(word);
    const std::string_view line = made.text;
    try {
      take_instruction(text, word, std::move(made));
      text.expect(";");
    } catch (const fault& found) {
      fail(found.what(), "\n  at ", line);
    }
  }

  void take_instruction(tokens& text, std::string_view word, instruction made) {
    if (word == "call" || word == "call.uni") return take_call(text, std::move(made));
    const bool is_branch = word == "bra" || word == "bra.uni";
    if (word == "exit" || (word == "ret" && depth_ == 0)) {
      made.kind = flow::exit;
    } else if (is_branch || word == "ret") {
      made.kind = flow::branch;
      names_.add_branch(is_branch ? text.take() : end_of_function);
    } else {
      std::vector<operand> operands;
      for (; text.peek() != ";"; text.take_if(",")) operands.push_back(take_operand(text));
      statement parsed(word, std::move(operands));
      made.run = decode_instruction(parsed);
      made.kind = parsed.kind;
      made.members = parsed.members.value_or(names_.constant(all_lanes));
      made.is_move = parsed.opcode() == "mov" || parsed.opcode() == "cvta" || word.starts_with("ld.param") ||
                     word.starts_with("st.param");
    }
    kernel_.code.push_back(std::move(made));
  }

  void take_call(tokens& text, instruction made) {
    if (made.guard) fail("unknown form of call: one with a predicate");
    std::vector<register_id> arguments;
    const auto take_argument = [&] { arguments.push_back(names_.find(text.take())); };
    take_list(text, take_argument);
    text.take_if(",");
    const std::string_view name = text.take();
    text.take_if(",");
    take_list(text, take_argument);

    const bool is_assertion = name == "__assertfail";
    made.run = [is_assertion](warp& /*unused*/, lane_mask /*active*/) {
      if (is_assertion) fail("an assertion failed");
    };
    kernel_.code.push_back(std::move(made));
    if (is_assertion) return;
    if (module_.definition(name).empty()) fail("unknown function ", name);
    take_function(tokens(module_.definition(name)), name, arguments);
  }

  operand take_operand(tokens& text) {
    operand found;
    if (text.take_if("[")) {
      found.parts.push_back(take_value(text));
      if (text.take_if("+") || text.peek() == "-") found.offset = text.take_number();
      text.expect("]");
    } else if (text.take_if("{")) {
      for (; !text.take_if("}"); text.take_if(",")) found.parts.push_back(take_value(text));
    } else {
      found.is_negated = text.take_if("!");
      found.parts.push_back(take_value(text));
      if (text.take_if("|")) found.parts.push_back(take_value(text));
    }
    return found;
  }

  register_id take_value(tokens& text) {
    return text.is_at_number() ? names_.constant(text.take_number()) : names_.find(text.take());
  }

  kernel& kernel_;
  ptx_module& module_;
  symbols names_;
  int depth_ = 0;
};

}  // namespace

kernel decode_kernel(ptx_module& source, std::string_view name) {
  kernel made;
  made.name = name;
  try {
    decoder(made, source).take_kernel(tokens(source.definition(name)));
  } catch (const fault& found) {
    fail(found.what(), "\n  in ", name);
  }
  rank_for_reconvergence(made.code);
  return made;
}

}  // namespace emulator
