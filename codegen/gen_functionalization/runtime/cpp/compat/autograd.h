// Autograd's nodes and histories.
#pragma once

#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "tensors.h"

namespace GENERATED::detail {
namespace {

namespace autograd = torch::autograd;

// A shared_ptr in older releases, and an intrusive_ptr in newer ones.
using NodePtr = decltype(autograd::Edge::function);

class Backward final : public autograd::Node {
 public:
  // Takes the gradients of the outputs, and gives one for each edge.
  using Formula = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

  Backward(std::string name, autograd::edge_list edges, Formula formula)
      : Node(std::move(edges)), name_(std::move(name)), formula_(std::move(formula)) {}

  std::string name() const override { return "Backward[" + name_ + "]"; }

 private:
  std::vector<Tensor> apply(std::vector<Tensor>&& gradients) override {
    const bool any = std::any_of(gradients.begin(), gradients.end(),
                                 [](const Tensor& g) { return g.defined(); });
    return any ? formula_(gradients) : std::vector<Tensor>(num_outputs());
  }

  std::string name_;
  Formula formula_;
};

template <class Pointer = NodePtr>
Pointer backward_node(std::string name, autograd::edge_list edges, Backward::Formula formula) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::make_shared<Backward>(std::move(name), std::move(edges), std::move(formula));
  } else {
    using Node = std::conditional_t<true, Backward, Pointer>;  // not looked at in older releases
    return c10::make_intrusive<Node>(std::move(name), std::move(edges), std::move(formula));
  }
}

// As a write does: the tensor's views get new histories too.
inline void replace_history(const Tensor& tensor, NodePtr node) {
  const uint32_t number = node->add_input_metadata(tensor);
  autograd::impl::rebase_history(tensor, {std::move(node), number});
}

inline void bump_version(const Tensor& tensor) { autograd::impl::bump_version(tensor); }

inline void set_version(const Tensor& tensor, int64_t version) {
  c10::VariableVersion(impl_of(tensor).version_counter()).set_version(version);
}

}  // namespace
}  // namespace GENERATED::detail
