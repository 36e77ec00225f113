// The kernels of views: a new step on the chain of the base.
#pragma once

#include "composites.h"
#include "writes.h"

namespace GENERATED {
namespace detail {
namespace {

// A view that is ready to be wrapped, or to replace its base. Its step follows the
// first `kept` links of the base's chain.
struct Planned {
  std::shared_ptr<Step> step;
  Tensor value;
  size_t kept;
};

// AOTAutograd rebuilds an output that aliases an input with as_strided, unless it
// may replay the chain. That is wrong for other dtypes, bits and root layouts.
void allow_replay_if_needed(const Chain& chain) {
  bool is_needed = false;
  for (const Link& link : chain) {
    const Step* step = as_step(link);
    if (step == nullptr) continue;
    if (!step->can_replay) return;
    is_needed =
        is_needed || !step->only_selects() || (link == chain[0] && !step->before.is_plain());
  }
  for (const Link& link : chain) {
    if (is_needed && as_step(link)) link->has_symbolic_inputs = false;
  }
}

// Puts the step on `chain`, which is a copy of the base's or the base's own.
void extend(Chain& chain, const Tensor& base, const Planned& planned) {
  if (planned.kept == 0) {
    const Step* first = chain.empty() ? nullptr : as_step(chain[0]);
    planned.step->root = first ? first->root : WeakImpl(base.getIntrusivePtr());
  }
  chain.resize(planned.kept);
  chain.push_back(planned.step);
  if (!under_transform()) allow_replay_if_needed(chain);
}

Tensor wrap_view(const Tensor& base, const Planned& planned) {
  Tensor view =
      at::detail::make_tensor<ViewWrapper>(planned.value, &wrapper_of(base), planned.step);
  Wrapper& wrapper = wrapper_of(view);
  chain_of(wrapper).pop_back();
  extend(chain_of(wrapper), base, planned);
  mark_up_to_date(wrapper);
  const Geometry& geometry = planned.step->after;
  if (geometry.conj != view.is_conj()) view._set_conj(geometry.conj);
  if (geometry.neg != view.is_neg()) view._set_neg(geometry.neg);
  return view;
}

void turn_into_view(const Tensor& tensor, const Planned& planned) {
  Wrapper& wrapper = wrapper_of(tensor);
  Step& step = *planned.step;
  // The tensor may be an input, which gets the strides of its last value.
  step.keeps_layout =
      under_transform() && typeid(wrapper) == typeid(Wrapper) && step.after.is_dense();
  value_of(wrapper) = step.keeps_layout ? restrided(planned.value, step.after) : planned.value;
  extend(chain_of(wrapper), tensor, planned);
  mark_up_to_date(wrapper);
  metadata_changed(wrapper) = true;
  present(wrapper, step.after);
}

// The earliest tensor on the way to `tensor` whose storage holds the same kind of
// element: the number of links that lead to it, and its geometry.
std::pair<size_t, Geometry> anchor_of(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  const Chain& chain = chain_of(wrapper);
  size_t kept = chain.size();
  const Step* earliest = nullptr;
  for (; kept > 0 && last_step(wrapper); --kept) {
    const Step* step = as_step(chain[kept - 1]);
    if (!step || !step->located || !step->only_selects() || step->hides_gradient()) break;
    earliest = step;
  }
  return {kept, earliest ? earliest->before : geometry_of(tensor)};
}

Tensor anchor_value(const Tensor& tensor, size_t kept) {
  Wrapper& wrapper = wrapper_of(tensor);
  const c10::ArrayRef<Link> chain = chain_of(wrapper);
  return kept == chain.size() ? synced(tensor)
                              : replayed(root_value(wrapper), chain.slice(0, kept));
}

// A view of the storage of `tensor` with the given geometry. It has no value yet.
Planned storage_view(const Tensor& tensor, Geometry geometry) {
  auto step = std::make_shared<StorageStep>();
  auto [kept, anchor] = anchor_of(tensor);
  step->before = std::move(anchor);
  step->after = std::move(geometry);
  step->located = is_located(tensor);
  step->can_replay = !step->before.symbolic() && !step->after.symbolic();
  return {std::move(step), Tensor(), kept};
}

// Where a call of `op` on the storage of `base` points, by the names of its arguments.
Geometry addressed_by(const OperatorHandle& op, c10::ArrayRef<IValue> arguments,
                      const Geometry& base) {
  const auto named = [&](const char* name) {
    const auto position = op.schema().argumentIndexWithName(name);
    return position ? arguments[*position] : IValue();
  };
  const IValue offset = named("storage_offset");
  Geometry geometry = base.moved(named("size").toSymIntVector(), named("stride").toSymIntVector(),
                                 offset.isNone() ? base.offset : offset.toSymInt());
  TORCH_CHECK(geometry.sizes.size() == geometry.strides.size(),
              "mismatch in length of strides and shape");
  for (const auto& numbers : {geometry.sizes, geometry.strides, {geometry.offset}}) {
    for (const SymInt& number : numbers) {
      TORCH_CHECK(number.is_symbolic() || number >= 0, op.operator_name(),
                  ": sizes, strides and the storage offset cannot be negative");
    }
  }
  return geometry;
}

// Runs the view on meta tensors with eager's geometry. The last item is the base.
std::vector<Tensor> ghost_outputs(const View& view, const Stack& given) {
  Stack stack = given;
  map_last(stack, stack.size(), [](const Tensor& tensor) { return geometry_of(tensor).ghost(); });
  const Tensor base = stack[view.base].toTensor();
  const Unobserved guard;
  call_boxed(operator_named(view.view), stack);
  std::vector<Tensor> outputs = view.copy_only ? std::vector{base} : tensors_in(stack);
  outputs.push_back(base);
  return outputs;
}

// The same, or nothing where the view cannot run there. Without `is_strict`, that
// includes a layout that eager refuses: the base's is then only an estimate.
std::vector<Tensor> ghost_outputs_if_any(const View& view, const Stack& given, bool is_strict) {
  if (!operator_named(view.view).hasComputedKernelForDispatchKey(DispatchKey::Meta)) return {};
  try {
    return ghost_outputs(view, given);
  } catch (const std::exception&) {
    if (is_strict) throw;
    return {};
  }
}

Stack values_of(Stack arguments) {
  map_last(arguments, arguments.size(),
           [](const Tensor& tensor) { return is_functional(tensor) ? synced(tensor) : tensor; });
  return arguments;
}

Planned plan_storage_view(const View& view, const Stack& given) {
  const Tensor& base = given[view.base].toTensor();
  const OperatorHandle& op = operator_named(view.view);
  const Geometry before = geometry_of(base);
  const bool is_spelled_out =
      op.schema().argumentIndexWithName("size") && op.schema().argumentIndexWithName("stride");
  Planned planned = storage_view(base, is_spelled_out ? addressed_by(op, given, before)
                                                      : Geometry(ghost_outputs(view, given)[0]));

  // The operator itself is right on a value that lies in the root as eager's does.
  Wrapper& wrapper = wrapper_of(base);
  const bool may_be_direct = chain_of(wrapper).empty() || reapplies_views();
  if (is_spelled_out && may_be_direct && before.describes(synced(base)) &&
      (chain_of(wrapper).empty() || share_storage(wrapper.value(), root_value(wrapper)))) {
    planned.value =
        OperatorStep::outputs(view, values_of(given), before, reapplies_views())[0].toTensor();
  } else {
    planned.value = planned.step->forward(anchor_value(base, planned.kept));
  }
  return planned;
}

bool holds_symbols(const IValue& value) {
  if (value.isList()) {
    const auto items = value.toListRef();
    return std::any_of(items.begin(), items.end(), holds_symbols);
  }
  return value.isTensor() || (value.isSymInt() && value.toSymInt().is_symbolic());
}

// Calls the view, and replaces each output by what `finish` makes of its plan. A
// plan without a step is an output that the operator copied.
Stack plan_views(const View& view, const Stack& given,
                 c10::function_ref<Tensor(const Planned&)> finish) {
  const BelowThePass guard;
  if (view.inverse == Inverse::storage) return {finish(plan_storage_view(view, given))};

  const Tensor& base = given[view.base].toTensor();
  const bool reapply = reapplies_views();
  const Geometry before = geometry_of(base);
  Stack arguments = values_of(given);
  if (view.inverse == Inverse::view || view.inverse == Inverse::reinterpret) {
    Tensor& value = arguments[view.base].toTensor();
    if (!before.conj && !before.neg) value = without_bits(value);
  }
  const Tensor value = arguments[view.base].toTensor();
  Stack outputs = OperatorStep::outputs(view, arguments, before, reapply);
  arguments[view.base] = IValue();

  const bool base_is_located = is_located(base);
  const bool keeps_geometry = view.inverse == Inverse::identity || view.inverse == Inverse::detach;
  const bool values_tell = reapply && !view.copy_only && before.describes(value);
  std::vector<Tensor> ghosts;
  if (!values_tell && !keeps_geometry && before.strided && view.inverse != Inverse::none) {
    const bool is_strict =
        reapply && base_is_located && before.concrete() && view.layout != Layout::strides;
    ghosts = ghost_outputs_if_any(view, given, is_strict);
  }

  const bool is_multi_output = outputs.size() > 1 || outputs[0].isList();
  const bool can_replay = !(before.symbolic() && view.layout != Layout::any) &&
                          std::none_of(arguments.begin(), arguments.end(), holds_symbols);
  size_t number = 0;
  SymInt start = 0;
  map_last(outputs, outputs.size(), [&](const Tensor& output) {
    const size_t index = number++;
    const Tensor& witness = ghosts.empty() ? output : ghosts.at(index);
    // A custom view may copy a base that is not contiguous, as reshape does.
    const Tensor& witness_base = ghosts.empty() ? value : ghosts.back();
    if (view.layout == Layout::strides && (values_tell || !ghosts.empty()) &&
        !before.is_contiguous() && share_storage(witness_base, witness_base) &&
        !share_storage(witness, witness_base)) {
      return finish({nullptr, output, 0});
    }
    auto step = std::make_shared<OperatorStep>(view, arguments);
    step->before = before;
    step->after = keeps_geometry ? before : Geometry(witness);
    step->located = base_is_located && (values_tell || keeps_geometry || !ghosts.empty());
    step->can_replay = can_replay && !(view.inverse == Inverse::slice_piece && before.symbolic());
    step->is_multi_output = is_multi_output;
    step->out_index = static_cast<int64_t>(index);
    if (view.inverse == Inverse::slice_piece) {
      step->start = start;
      start += output.sym_size(arguments[view.dim].toInt());
    }
    return finish(
        {std::move(step), on_device_of(value, output), chain_of(wrapper_of(base)).size()});
  });
  return outputs;
}

Stack gathered(const Frame& frame, Positions positions) {
  Stack arguments;
  arguments.reserve(positions.size());
  for (const int position : positions) arguments.push_back(frame[position]);
  return arguments;
}

}  // namespace
}  // namespace detail

void Call::view(const View& view, Positions arguments) {
  using namespace detail;
  const Stack given = gathered(frame_, arguments);
  const Tensor& base = given[view.base].toTensor();
  if (!is_functional(base)) return call_on_values(frame_, /*wraps_results=*/false);
  frame_.give(plan_views(view, given, [&](const Planned& planned) {
    return planned.step ? wrap_view(base, planned) : wrapped(planned.value);
  }));
}

void Call::view_in_place(const View& view, Positions arguments) {
  using namespace detail;
  const Stack given = gathered(frame_, arguments);
  const Tensor& base = given[view.base].toTensor();
  if (!is_functional(base)) return call_on_values(frame_, /*wraps_results=*/false);
  plan_views(view, given, [&](const Planned& planned) {
    if (planned.step) {
      turn_into_view(base, planned);
    } else {
      start_afresh(wrapper_of(base), planned.value);
    }
    return base;
  });
  frame_.give(Stack(frame_.op.schema().returns().size(), base));
}

}  // namespace GENERATED
