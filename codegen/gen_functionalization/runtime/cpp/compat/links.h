// AOTAutograd rebuilds an output that is a view by replaying its links, and pickles them for
// its cache. It can pickle only PyTorch's own classes. So under a compiler a link is
// PyTorch's, and carries ours in its deleter.
#pragma once

#include "protocol.h"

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

// Only the library that made a pair can be sure to find it: libc++ tells the deleter's type in
// one library from the same type in another. So it searches for the others too.
inline void share_paired_links() {
  static const auto earlier = protocol->find_own_link;
  protocol->find_own_link = [](const Link& link) {
    const auto* pair = std::get_deleter<gen_functionalization_links::Pair>(link);
    return pair ? pair->own.get() : earlier ? earlier(link) : nullptr;
  };
}

inline ViewMeta& own_of(const Link& link) {
  ViewMeta* own = protocol->find_own_link ? protocol->find_own_link(link) : nullptr;
  // A library of release 0.1 takes no part in the protocol.
  if (const auto* pair = own ? nullptr : std::get_deleter<gen_functionalization_links::Pair>(link))
    own = pair->own.get();
  return own ? *own : *link;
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
