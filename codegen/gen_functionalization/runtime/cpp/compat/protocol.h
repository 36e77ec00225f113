// Where the generated libraries of one process meet. Each has a private copy of the runtime,
// so they share no symbol and no type_info. They share one `Protocol`, which the first to be
// loaded makes, and whose address an operator gives to the others.
#pragma once

#include "fields.h"

namespace GENERATED::detail {
namespace {

// Raised whenever `Protocol` or `Notes` changes. Libraries that differ in it refuse to meet.
constexpr int kProtocolVersion = 1;

struct Protocol {
  // These two come first in every version.
  int version = kProtocolVersion;
  const char* first_library = GENERATED_NAME;

  c10::DeleterFnPtr destroy_notes = nullptr;

  // Of each library that pairs links: the one that it has paired with PyTorch's, or null.
  ViewMeta* (*find_own_link)(const Link&) = nullptr;

  // The aten library follows inputs that share memory. While there are no `memories`, no call
  // concerns it. `before_call` returns true if it has served the call.
  std::atomic<int> memories = 0;
  bool (*before_call)(const OperatorHandle&, Stack&) = nullptr;
  void (*before_write)(const Tensor&) = nullptr;
  void (*after_write)(const Tensor&) = nullptr;
  void (*follow)(SharedStorage&) = nullptr;
};

Protocol* protocol = nullptr;

// Sets `protocol`, or says why this library cannot work with those before it.
inline std::optional<std::string> join_other_libraries() {
  const c10::OperatorName name("gen_functionalization::cpp_libraries", "");
  constexpr DispatchKey key = DispatchKey::CompositeExplicitAutograd;
  auto& dispatcher = c10::Dispatcher::singleton();
  if (!dispatcher.findSchema(name)) {
    const auto give = [address = reinterpret_cast<int64_t>(new Protocol)](
                          const OperatorHandle&, DispatchKeySet, Stack& stack) {
      stack.emplace_back(address);
    };
    c10::FunctionSchema schema(name.name, "", {}, {c10::Argument("", c10::IntType::get())});
    new auto(dispatcher.registerDef(std::move(schema), kOrigin));
    new auto(register_kernel(name, key, boxed_kernel(give)));
  }
  Stack stack;
  dispatcher.findSchema(name)->callBoxedForDispatchKey(key, stack);
  protocol = reinterpret_cast<Protocol*>(stack[0].toInt());
  if (protocol->version == kProtocolVersion) return std::nullopt;
  return c10::str(GENERATED_NAME " cannot be loaded beside ", protocol->first_library,
                  ", which another release of gen-functionalization wrote. Generate and build ",
                  protocol->version < kProtocolVersion ? protocol->first_library : GENERATED_NAME,
                  " again, with the newer release.");
}

}  // namespace
}  // namespace GENERATED::detail
