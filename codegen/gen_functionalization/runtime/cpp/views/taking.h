// Calling a view on the value of its base, and making a step for each output.
#pragma once

#include "../core/redispatch.h"
#include "chains.h"
#include "meta.h"
#include "operator_step.h"

namespace GENERATED::detail {
namespace {

// Without views below the pass, an operator such as a convolution may lay its result
// out otherwise than in eager. An input's layout and a vector's are beyond doubt.
bool has_certain_layout(const Tensor& tensor) {
  SharedStorage& storage = storage_of(wrapper_of(tensor));
  const bool is_input = possible_input(storage).defined() && !is_included(DispatchKey::Python);
  return under_transform() && (is_input || storage.base().dim() <= 1);
}

Tensor value_for_view(const Tensor& tensor) {
  return is_functional(tensor) ? synced(tensor) : tensor;
}

Stack values_of(Arguments given) {
  Stack arguments = given.vec();
  map_last(arguments, arguments.size(), value_for_view);
  return arguments;
}

// Takes the value out of a wrapper that PyTorch's kernel made, and returns its link.
Link unwrap_pytorchs(Tensor& output) {
  const Link link = chain_of(wrapper_of(output)).back();
  output = unwrapped(output);
  return link;
}

NewView take_storage_view(const View& view, Arguments given) {
  const Tensor& base = given[view.base].toTensor();
  const OperatorHandle& op = operator_named(view.view);
  const Geometry before = geometry_of(base);
  const bool is_spelled_out =
      op.schema().argumentIndexWithName("size") && op.schema().argumentIndexWithName("stride");
  NewView new_view = storage_view(base, is_spelled_out ? addressed_by(op, given, before)
                                                       : Geometry(meta_outputs(view, given)[0]));

  // Only the caller's memory has the elements around an input.
  const bool is_within_reach =
      new_view.lead.empty() || storage_of(wrapper_of(base)).generation() == 0;
  if (is_spelled_out && is_within_reach && value_has_eager_storage(base) &&
      (reapplies_views() || !has_bits(base))) {
    Stack stack = values_of(given);
    const bool is_of_base =
        new_view.lead.empty() && new_view.kept == chain_of(wrapper_of(base)).size();
    const bool is_paired =
        is_of_base && under_compiler() && call_pytorchs_view(op, stack, view.base);
    if (!is_paired) call_boxed(operator_named(reapplies_views() ? view.view : view.copy), stack);
    new_view.value = stack[0].toTensor();
    if (is_paired) new_view.pytorchs = unwrap_pytorchs(new_view.value);
    new_view.step->needs_eager_strides = is_paired;
  } else {
    new_view.value = new_view.step->forward(base_value(base, new_view));
  }
  return new_view;
}

// Only constants can be replayed on real tensors.
bool is_constant(const IValue& value) {
  if (!value.isList()) return !value.isTensor() && !is_symbolic(value);
  const auto items = value.toListRef();
  return std::all_of(items.begin(), items.end(),
                     [](const IValue& item) { return item.isInt() || is_constant(item); });
}

// Its value is what it began as, and so has eager's geometry.
bool is_untouched_root(Wrapper& wrapper) {
  SharedStorage& storage = storage_of(wrapper);
  const Notes* notes = notes_of(storage);
  return chain_of(wrapper).empty() && storage.generation() == 0 && !(notes && notes->root);
}

// The outputs of one call of a view, and what is known of their geometry in eager.
class ViewCall {
 public:
  // With `writes`, the view is taken of the value from before them.
  ViewCall(const Frame& frame, const View& view, Stack given, const PieceWrites* writes)
      : view_(view),
        base_(std::move(given[view.base]).toTensor()),
        first_(std::make_shared<OperatorStep>(view, given)),
        before_(first_->before),
        others_(first_->arguments()),
        outputs_(std::move(given)) {
    // Filled in where it stays: moving a geometry costs as much as reading it.
    const bool is_untouched = is_untouched_root(wrapper_of(base_));
    if (is_untouched) {
      first_->before.read(wrapper_of(base_).value());
    } else if (const Geometry* recorded = recorded_geometry(base_)) {
      first_->before = *recorded;
    } else {
      first_->before.read(base_);
    }
    const bool reapply = reapplies_views();
    const bool may_change_dtype =
        view.inverse == Inverse::view || view.inverse == Inverse::reinterpret;
    value_ = writes ? value_before(*writes, wrapper_of(base_)) : synced(base_);
    if (may_change_dtype && !before_.conj && !before_.neg) value_ = without_bits(value_);
    const bool is_as_in_eager = is_untouched || before_.describes(value_);
    can_replay_ = std::all_of(others_.begin(), others_.end(), is_constant);
    if (!can_replay_) {
      for (IValue& other : first_->arguments()) other = map_tensors(other, value_for_view);
      outputs_.assign(others_.begin(), others_.end());
    }
    // A custom view may return its base, which a compiler would then take for the result.
    const bool hides_base = view.needs == Needs::strides && under_compiler();
    outputs_[view.base] = hides_base ? value_.alias() : value_;
    if (!is_as_in_eager)
      OperatorStep::lay_out(view, outputs_[view.base].toTensor(), before_, reapply);
    const OperatorHandle& op = first_->called();
    if (!reapply && view.inverse == Inverse::detach && is_aten(op.operator_name())) {
      outputs_.clear();
      outputs_.emplace_back(detached(value_, reapply));
    } else if (!reapply && view.inverse == Inverse::slice_piece &&
               value_.key_set().has(DispatchKey::FuncTorchBatched) &&
               !op.hasKernelForDispatchKey(DispatchKey::FuncTorchBatched)) {
      outputs_ = {slices()};
    } else {
      std::optional<WithoutDerivatives> guard;
      takes_again_ = !reapply && view.needs != Needs::strides &&
                     (value_.is_complex() ||
                      (view.inverse == Inverse::view && view.needs == Needs::contiguous)) &&
                     has_derivatives(value_);
      if (takes_again_ || (view.inverse == Inverse::detach && !reapply)) guard.emplace();
      is_paired_ = reapply && !frame.is_outermost && under_compiler() && before_.strided &&
                   tensors_in(others_).empty() && call_pytorchs_view(op, outputs_, view.base);
      // A tensor argument may be a tangent, which autograd must see.
      if (!is_paired_ && !can_replay_) call_boxed(op, outputs_);
      if (!is_paired_ && can_replay_) redispatch(frame, op, outputs_, /*is_view=*/reapply);
    }

    const bool values_tell = reapply && !view.copy_only && is_as_in_eager;
    located_ = is_located(base_);
    if (!values_tell && !keeps_geometry() && before_.strided && view.inverse != Inverse::none) {
      const bool is_strict = (reapply || has_certain_layout(base_)) && located_ &&
                             before_.concrete() && before_.describes(base_) &&
                             view.needs != Needs::strides &&
                             std::none_of(others_.begin(), others_.end(), is_symbolic);
      Stack arguments = others_.vec();
      arguments[view.base] = base_;
      metas_ = meta_outputs_if_any(view, arguments, is_strict);
    }
    knows_geometry_ = values_tell || !metas_.empty();
  }

  // Replaces each output by what `finish` makes of it.
  Stack finished(Finish finish) && {
    is_multi_output_ = outputs_.size() > 1 || outputs_[0].isList();
    if (!is_multi_output_) {
      Tensor& output = outputs_[0].toTensor();
      output = finish(base_, new_view_of(std::move(output), 0));
    } else {
      size_t number = 0;
      map_last(outputs_, outputs_.size(),
               [&](const Tensor& output) { return finish(base_, new_view_of(output, number++)); });
    }
    return std::move(outputs_);
  }

 private:
  bool keeps_geometry() const {
    return view_.inverse == Inverse::identity || view_.inverse == Inverse::detach;
  }

  // The pieces one by one, since vmap has no fallback for an operator that returns a list.
  Tensors slices() const {
    Stack arguments = others_.vec();
    arguments[view_.base] = base_;
    Tensors pieces = meta_outputs(view_, arguments);
    pieces.pop_back();
    const int64_t dim = others_[view_.dim].toInt();
    SymInt end = 0;
    for (Tensor& piece : pieces) {
      const SymInt start = std::exchange(end, end + piece.sym_size(dim));
      piece = at::slice_copy_symint(value_, dim, start, end);
    }
    return pieces;
  }

  // A custom view may copy a base that is not contiguous, as reshape does.
  bool was_copied(const Tensor& witness) const {
    const Tensor& base = metas_.empty() ? value_ : metas_.back();
    return view_.needs == Needs::strides && knows_geometry_ && !before_.is_contiguous() &&
           share_storage(base, base) && !share_storage(witness, base);
  }

  NewView new_view_of(Tensor output, size_t number) {
    const Link pytorchs = is_paired_ ? unwrap_pytorchs(output) : nullptr;
    const Tensor& witness = metas_.empty() ? output : metas_.at(number);
    if (was_copied(witness)) return {nullptr, output, 0};
    // With one output the step is given away, and outlives this call in its chain.
    auto step = !is_multi_output_ ? std::move(first_)
                : number == 0     ? first_
                                  : std::make_shared<OperatorStep>(view_, others_);
    if (number > 0) step->before = before_;
    if (keeps_geometry()) {
      step->after = before_;
    } else {
      step->after.read(witness);
    }
    step->located = located_ && (knows_geometry_ || keeps_geometry());
    step->can_replay = can_replay_;
    step->sizes_vary = sizes_vary(base_);
    step->needs_eager_strides = is_paired_ && view_.needs != Needs::any;
    // The same bits under another dtype have no gradient.
    if (before_.dtype != step->after.dtype &&
        c10::toRealValueType(before_.dtype) != c10::toRealValueType(step->after.dtype))
      step->hides_gradient = true;
    step->is_multi_output = is_multi_output_;
    step->out_index = static_cast<int64_t>(number);
    if (view_.inverse == Inverse::slice_piece) {
      step->start = next_start_;
      next_start_ += output.sym_size(others_[view_.dim].toInt());
      step->is_last_piece =
          step->sizes_vary && next_start_ == value_.sym_size(others_[view_.dim].toInt());
    }
    const size_t depth = chain_of(wrapper_of(base_)).size();
    // A compiler gives an input the strides of its last value.
    step->by_strides = view_.copy_only && depth == 0 && under_compiler() && step->located &&
                       before_.reads_like(step->after);
    if (step->by_strides || takes_again_) output = step->take(value_);
    return {std::move(step), on_device_of(value_, std::move(output)), depth, pytorchs};
  }

  const View& view_;
  const Tensor base_;
  std::shared_ptr<OperatorStep> first_;  // the step of the first output
  const Geometry& before_;
  const Arguments others_;
  Stack outputs_;
  Tensor value_;
  Tensors metas_;
  bool can_replay_ = false;
  bool is_paired_ = false;
  bool takes_again_ = false;  // by operators that can differentiate complex numbers
  bool located_ = false;
  bool knows_geometry_ = false;
  bool is_multi_output_ = false;
  SymInt next_start_ = 0;
};

// XLA takes a diagonal rightly only over the last two dimensions, in rising order.
bool is_wrong_on_xla(const View& view, Arguments given) {
  const Tensor& base = given[view.base].toTensor();
  if (!base.is_xla()) return false;
  const auto dim = operator_named(view.view).schema().argumentIndexWithName("dim2");
  const auto wrapped = [&](int at) { return at::maybe_wrap_dim(given[at].toInt(), base.dim()); };
  return dim && (wrapped(*dim - 1) != base.dim() - 2 || wrapped(*dim) != base.dim() - 1);
}

Stack take_views(const Frame& frame, const View& view, Stack given, Finish finish,
                 const PieceWrites* writes = nullptr) {
  const SkipFunctionalize guard;
  if (view.inverse == Inverse::storage || is_wrong_on_xla(view, given))
    return {finish(given[view.base].toTensor(), take_storage_view(view, given))};
  return ViewCall(frame, view, std::move(given), writes).finished(finish);
}

}  // namespace
}  // namespace GENERATED::detail
