// Tells autograd of the aliases of custom views, and generates their gradients.
// An eager call is left alone. Where the pass calls the kernel on plain tensors, what
// the kernel has told autograd through PyTorch's operators stands.
#pragma once

#include "../views/meta.h"
#include "tracking.h"

namespace GENERATED::detail {
namespace {

// One output of one call of a view, to be taken again of another base.
class ViewAgain final : public autograd::ViewFunc {
 public:
  ViewAgain(const Tracked& tracked, c10::ArrayRef<IValue> arguments, size_t output)
      : name_(tracked.name),
        arguments_(arguments.vec()),
        base_(tracked.arguments[0]),
        output_(output) {
    arguments_[base_] = IValue();
  }

  Tensor operator()(const Tensor& base) const override {
    Stack arguments = arguments_;
    arguments[base_] = base;
    const CallOfThePass mark;
    return tensors_in(views_of(operator_named(name_), std::move(arguments), base_)).at(output_);
  }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<SymInt>> /*symbols*/,
                                          std::optional<Tensors> /*tensors*/) const override {
    return std::make_unique<ViewAgain>(*this);
  }

 private:
  const char* name_;
  Stack arguments_;
  int base_;
  size_t output_;
};

// The gradient of any view: each element adds to the one that it shows.
Tensor view_gradient(const ViewAgain& view_of, const Geometry& base, const Tensor& gradient,
                     bool is_one_to_one) {
  const Tensor result = zeros_with(base, gradient);
  if (is_one_to_one) {
    view_of(result).add_(gradient);
    return result;
  }
  Geometry of_numbers = base;
  of_numbers.dtype = at::kLong;
  const Tensor numbers =
      at::arange(c10::Scalar(base.numel()), at::dtype(at::kLong).device(gradient.device()));
  const Tensor shown =
      view_of(zeros_with(of_numbers, numbers).copy_(numbers.view_symint(base.sizes)));
  return result.flatten().index_add(0, shown.flatten(), gradient.flatten()).view_symint(base.sizes);
}

// Whether the operator gave a view, where it may copy as reshape does.
bool is_true_view(const Tensor& output, size_t number, const Tracked& tracked, Arguments given) {
  const int position = tracked.arguments[0];
  const Tensor& base = given[position].toTensor();
  if (share_storage(output, base) || base.is_contiguous()) return true;
  if (share_storage(base, base)) return false;
  // The wrapper of a transform has no storage.
  const View view{.view = tracked.name, .base = position};
  const Tensors metas = meta_outputs_if_any(view, given, /*is_strict=*/false);
  return metas.empty() || share_storage(metas.at(number), metas.back());
}

// The same bits under another dtype have none, as with `view(dtype)`.
bool can_have_gradient(const Tensor& output, const Tensor& base) {
  return c10::toRealValueType(output.scalar_type()) == c10::toRealValueType(base.scalar_type());
}

// Whether nothing takes the call first, so that the kernel gets the caller's tensor.
bool runs_eagerly(const Tensor& base) {
  constexpr DispatchKeySet wrappers({DispatchKey::Python, DispatchKey::Functionalize,
                                     DispatchKey::FuncTorchBatched,
                                     DispatchKey::FuncTorchGradWrapper});
  return !base.key_set().has_any(wrappers) && !is_included(DispatchKey::Python);
}

// As the result of `detach`, it counts its writes with another tensor and has no history.
bool is_detached(const Tensor& output) { return !output.requires_grad() && shares_version(output); }

bool is_eager_call(const Tracked& tracked, Arguments given) {
  return !CallOfThePass::is_running && runs_eagerly(given[tracked.arguments[0]].toTensor());
}

bool view_autograd(const Tracked& tracked, const OperatorHandle& op, DispatchKeySet keys,
                   Stack& stack) {
  if (is_eager_call(tracked, arguments_of(op, stack))) return false;
  const Stack arguments = arguments_of(op, stack).vec();
  const Tensor& base = arguments[tracked.arguments[0]].toTensor();
  const bool in_place = tracked.role == Tracked::view_in_place;
  const bool needs_history = any_requires_grad({base});
  const Geometry geometry = needs_history ? Geometry(base) : Geometry();
  if (in_place) autograd::check_inplace(base, needs_history);
  // An in-place view changes the shape that the history of its base expects.
  const auto edges = needs_history ? autograd::collect_next_edges(base) : autograd::edge_list();
  const bool may_record = !in_place && runs_eagerly(base);
  const bool is_counted = in_place && !base.is_inference();
  const int64_t version = is_counted ? base._version() : 0;
  {
    std::optional<at::AutoDispatchBelowAutograd> guard;
    if (!may_record) guard.emplace();
    redispatch_after_autograd(op, keys, stack);
  }
  if (is_counted && base._version() == version) bump_version(base);
  const Tensors outputs = in_place ? Tensors{base} : returned_tensors(op, stack);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    if (!is_differentiable(output) || !can_have_gradient(output, base)) continue;
    if (may_record && (output.grad_fn() || is_detached(output))) continue;
    // A view gets its tangent from that of its base.
    TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent(base) || (!in_place && has_tangent(output)),
                                "forward-mode AD is not implemented for this call of ",
                                op.operator_name());
    if (!needs_history) continue;
    const bool is_one_to_one =
        is_true_view(output, i, tracked, arguments) && !may_repeat(Geometry(output));
    const auto node = backward_node(
        op, {},
        [view_of = ViewAgain(tracked, arguments, i), geometry,
         is_one_to_one](const Tensors& gradients) {
          return Tensors{view_gradient(view_of, geometry, gradients[0], is_one_to_one)};
        });
    node->set_next_edges(autograd::edge_list(edges));
    autograd::set_history(output, node);
  }
  return true;
}

void view_aliasing(const Tracked& tracked, const OperatorHandle& op, DispatchKeySet keys,
                   Stack& stack) {
  if (is_eager_call(tracked, arguments_of(op, stack)))
    return op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
  const Stack arguments = arguments_of(op, stack).vec();
  const Tensor& base = arguments[tracked.arguments[0]].toTensor();
  const size_t count = op.schema().returns().size();
  const bool may_record = runs_eagerly(base);
  {
    std::optional<at::AutoDispatchBelowADInplaceOrView> guard;
    if (!may_record) guard.emplace();
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
    map_last(stack, count,
             [&](const Tensor& output) { return output.is_same(base) ? base.alias() : output; });
  }
  using autograd::CreationMeta;
  const CreationMeta creation = c10::InferenceMode::is_enabled() ? CreationMeta::INFERENCE_MODE
                                : c10::GradMode::is_enabled()    ? CreationMeta::DEFAULT
                                                                 : CreationMeta::NO_GRAD_MODE;
  size_t number = 0;
  map_last(stack, count, [&](const Tensor& output) {
    const size_t index = number++;
    if (output.is_view() || (may_record && is_detached(output))) return output;
    if (!is_true_view(output, index, tracked, arguments)) return output;
    if (!can_have_gradient(output, base)) return autograd::as_view(base, output, false, false);
    const bool strides_suffice = supports_as_strided(base) &&
                                 !base.key_set().has(DispatchKey::Python) && !is_functional(base) &&
                                 Geometry(base).reads_like(Geometry(output));
    if (strides_suffice)
      return autograd::as_view(base, output, true, true, nullptr, nullptr, creation);
    const auto no_way_back = [name = tracked.name](const Tensor& /*view*/) -> Tensor {
      TORCH_CHECK_NOT_IMPLEMENTED(false, "the base of ", name,
                                  " cannot be rebuilt from the view alone");
    };
    return autograd::as_view(base, output, true, true,
                             std::make_unique<ViewAgain>(tracked, arguments, index), no_way_back,
                             creation);
  });
}

// ADInplaceOrView has no fallback to stand in front of: PyTorch skips the key.
const Installer views_installer([](const Names& left_out) {
  track_view = view_autograd;
  for (const Tracked* tracked = all_tracked; tracked; tracked = tracked->next) {
    const c10::OperatorName name = name_in(tracked->name);
    if (tracked->role != Tracked::view || left_out.count(name)) continue;
    const OperatorHandle op = handle_of(name);
    if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
        has_authors_kernel(op, DispatchKey::ADInplaceOrView))
      continue;
    const auto kernel = [tracked](const OperatorHandle& op, DispatchKeySet keys, Stack& stack) {
      view_aliasing(*tracked, op, keys, stack);
    };
    keep(register_kernel(name, DispatchKey::ADInplaceOrView, boxed_kernel(kernel)));
  }
});

}  // namespace
}  // namespace GENERATED::detail
