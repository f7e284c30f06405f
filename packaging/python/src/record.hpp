#pragma once

#include <utility>

#include "module.hpp"

namespace kvcache::python {

/// Gives a class `==`, a hash and a `repr`, all from the attributes that `fields` names.
void add_value_methods(nb::handle type, const nb::list& fields);

/// Binds a struct as an immutable value.
template <class Struct>
class record {
 public:
  record(nb::module_& module, const char* name, const char* doc) : type_(module, name, doc) {
    add_value_methods(type_, fields_);
  }

  template <class Member>
  record& field(const char* name, Member member) {
    if constexpr (std::is_member_object_pointer_v<Member>) {
      type_.def_ro(name, member);
    } else {
      type_.def_prop_ro(name, member);
    }
    fields_.append(name);
    return *this;
  }

  template <class... Arguments>
  record& def(Arguments&&... arguments) {
    type_.def(std::forward<Arguments>(arguments)...);
    return *this;
  }

 private:
  nb::class_<Struct> type_;
  nb::list fields_;
};

}  // namespace kvcache::python
