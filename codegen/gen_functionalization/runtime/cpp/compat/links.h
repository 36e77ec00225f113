// AOTAutograd rebuilds an output that is a view by replaying its links, and pickles them for
// its cache. It can pickle only PyTorch's own classes. So under a compiler a link is
// PyTorch's, and carries ours in its deleter.
#pragma once

#include "wrapper.h"

// Every generated library knows this type by the same name.
namespace gen_functionalization_links {
struct Pair {
  std::shared_ptr<at::functionalization::ViewMeta> pytorchs, own;
  void operator()(void* /*link*/) { pytorchs = own = nullptr; }
};
}  // namespace gen_functionalization_links

namespace GENERATED::detail {
namespace {

inline Link paired(const Link& pytorchs, Link own) {
  return Link(pytorchs.get(), gen_functionalization_links::Pair{pytorchs, std::move(own)});
}

inline ViewMeta& own_of(const Link& link) {
  const auto* pair = std::get_deleter<gen_functionalization_links::Pair>(link);
  return pair ? *pair->own : *link;
}

inline auto& pytorchs_view_kernels() {
  static auto& kernels = *new std::unordered_map<OperatorHandle, c10::SafeKernelFunction>;
  return kernels;
}

// To be called before the operator's kernel is replaced.
inline void remember_view_kernel(const OperatorHandle& op) {
  if (op.hasKernelForDispatchKey(DispatchKey::Functionalize) && op.schema().hasAnyAliasInfo() &&
      !op.schema().is_mutable())
    pytorchs_view_kernels().emplace(op,
                                    op.getComputedKernelForDispatchKey(DispatchKey::Functionalize));
}

// Takes the view through PyTorch's kernel, if it has one. The outputs are then wrappers.
inline bool call_pytorchs_view(const OperatorHandle& op, Stack& stack, int base) {
  const auto found = pytorchs_view_kernels().find(op);
  if (found == pytorchs_view_kernels().end()) return false;
  stack[base] = wrapped(stack[base].toTensor());
  found->second.callBoxed(op, DispatchKeySet(DispatchKey::Functionalize), &stack);
  return true;
}

}  // namespace
}  // namespace GENERATED::detail
