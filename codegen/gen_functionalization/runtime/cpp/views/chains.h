// Putting a new step on the chain of a tensor, and finding where in the chain a
// view of the storage belongs.
#pragma once

#include "../core/inputs.h"
#include "storage_steps.h"

namespace GENERATED::detail {
namespace {

// A view that is ready to be wrapped, or to replace its base. Its step follows the
// first `kept` links of the base's chain. Without a step, the operator has copied.
struct NewView {
  std::shared_ptr<Step> step;
  Tensor value;
  size_t kept;
  Link pytorchs = nullptr;  // the same view, as a compiler is to see it
  Chain lead = {};          // further steps, which come before it

  Link link() const { return pytorchs ? paired(pytorchs, step) : step; }
};

using Finish = c10::function_ref<Tensor(const Tensor& base, const NewView&)>;

// AOTAutograd rebuilds an output that aliases an input from the output's strides,
// unless it may replay the chain. That is right only for an unwritten, plain input
// and a view of the same dtype and bits.
void allow_replay_if_needed(const Chain& chain, bool was_written) {
  const auto needs_it = [&](const Link& link) {
    const Step* step = as_step(link);
    return step && (!step->only_selects() || (link == chain[0] && !step->before.is_like_new()));
  };
  if (!was_written && std::none_of(chain.begin(), chain.end(), needs_it)) return;
  for (const Link& link : chain) {
    if (Step* step = as_step(link)) step->allow_replay();
  }
}

// The chain of `view` is the base's with the new step after it. Puts the step in its place.
void settle(const Tensor& view, const Tensor& base, const NewView& new_view) {
  Wrapper& wrapper = wrapper_of(view);
  Chain& chain = chain_of(wrapper);
  const bool is_of_base = new_view.kept + 1 == chain.size() && new_view.lead.empty();
  set_generation(wrapper,
                 is_of_base ? generation_of(wrapper_of(base)) : storage_of(wrapper).generation());
  std::optional<WeakImpl> root;
  if (new_view.kept == 0 && chain.size() > 1) {
    if (const Step* first = as_step(chain[0])) root = first->root;
  } else if (new_view.kept == 0 && !(is_of_base && new_view.step->before.is_like_new())) {
    root.emplace(base.getIntrusivePtr());  // even a weak pointer keeps its value alive
  }
  if (!is_of_base) {
    chain.erase(chain.begin() + new_view.kept, chain.end() - 1);
    chain.insert(chain.end() - 1, new_view.lead.begin(), new_view.lead.end());
  }
  if (root) as_step(chain[0])->root = std::move(root);
  SharedStorage& storage = storage_of(wrapper);
  if (new_view.step->hides_gradient && under_transform())
    new_view.step->in_graphs = in_graphs(storage);
  // A copy of the caller's memory does not see what is written to it through another input.
  if (protocol->follow && storage.generation() == 0 &&
      !share_storage(new_view.value, storage.base()))
    protocol->follow(storage);
  if (!under_compiler()) return;
  allow_replay_if_needed(chain, storage.generation() > 0);
  const auto is_strided = [](const Link& link) {
    return as_step(link) && as_step(link)->needs_eager_strides;
  };
  if (std::none_of(chain.begin(), chain.end(), is_strided)) return;
  if (Notes* notes = notes_of(storage, /*create=*/true))
    notes->strided_views.emplace_back(view.getIntrusivePtr());
}

Tensor wrap_view(const Tensor& base, const NewView& new_view) {
  Tensor view = make_tensor<ViewWrapper>(new_view.value, &wrapper_of(base), new_view.link());
  Wrapper& wrapper = wrapper_of(view);
  settle(view, base, new_view);
  const Geometry& geometry = new_view.step->after;
  // A lazy value fills in the fields that the wrapper copies only when asked for them.
  if (!can_have_strides(new_view.value)) present(wrapper, geometry);
  if (geometry.conj != view.is_conj()) view._set_conj(geometry.conj);
  if (geometry.neg != view.is_neg()) view._set_neg(geometry.neg);
  return view;
}

void turn_into_view(const Tensor& tensor, const NewView& new_view) {
  Wrapper& wrapper = wrapper_of(tensor);

  set_value(wrapper, new_view.value);
  chain_of(wrapper).push_back(new_view.link());
  settle(tensor, tensor, new_view);
  mark_up_to_date(wrapper);
  mark_metadata_changed(wrapper);
  present(wrapper, new_view.step->after);
}

// The earliest tensor on the way to `tensor` that lies in the same storage, and
// with `must_read_alike` also has its dtype and bits.
struct Ancestor {
  Ancestor(const Tensor& tensor, bool must_read_alike) : geometry(geometry_of(tensor)) {
    Wrapper& wrapper = wrapper_of(tensor);
    const Chain& chain = chain_of(wrapper);
    for (depth = chain.size(); depth > 0 && last_step(wrapper); --depth) {
      const Step* step = as_step(chain[depth - 1]);
      if (!step || !step->located || !step->before.strided || step->adds_elements()) break;
      if (must_read_alike && !step->only_selects() && !dynamic_cast<const RowStep*>(step)) break;
      geometry = step->before;
      hides_gradient = hides_gradient || step->hides_gradient;
    }
  }

  bool misses(const Geometry& view) const {
    return geometry.concrete() && view.concrete() &&
           (may_repeat(geometry) || !covers(geometry, view));
  }

  Geometry geometry;
  size_t depth;
  bool hides_gradient = false;
};

// The value that the new step is taken of.
Tensor base_value(const Tensor& tensor, const NewView& new_view) {
  Wrapper& wrapper = wrapper_of(tensor);
  const c10::ArrayRef<Link> chain = chain_of(wrapper);
  const Tensor ancestor = new_view.kept == chain.size()
                              ? synced(tensor)
                              : replayed(root_value(wrapper), chain.slice(0, new_view.kept));
  return replayed(ancestor, new_view.lead);
}

// Set in the aten library. While its result lives, no other input may write to that part of the
// memory around the input of `tensor`.
std::shared_ptr<void> (*claim_outside)(const Tensor& tensor, const Geometry& part,
                                       bool is_written_back) =
    [](const Tensor&, const Geometry&, bool) { return std::shared_ptr<void>(); };

// A view of the storage of `tensor` with the given geometry. It has no value yet.
NewView storage_view(const Tensor& tensor, Geometry geometry, bool may_grow = false) {
  const auto storage_step = std::make_shared<StorageStep>();
  NewView new_view{storage_step, Tensor(), 0};
  Ancestor ancestor(tensor, /*must_read_alike=*/true);
  if (ancestor.misses(geometry)) {
    Ancestor wider(tensor, /*must_read_alike=*/false);
    if (wider.depth < ancestor.depth && wider.geometry.concrete() && wider.geometry.is_dense()) {
      const auto recast = std::make_shared<RecastStep>(wider.geometry, geometry);
      new_view.lead.push_back(recast);
      ancestor = std::move(wider);
      ancestor.geometry = recast->after;
    }
  }
  if (!may_grow && ancestor.depth == 0 && new_view.lead.empty() && ancestor.misses(geometry) &&
      under_transform()) {
    const Tensor input = possible_input(storage_of(wrapper_of(tensor)));
    if (has_storage_for(input, ancestor.geometry, bytes_of(geometry).second)) {
      const auto row =
          std::make_shared<RowStep>(ancestor.geometry, end_of(geometry), input, /*grows=*/false);
      row->claim = claim_outside(tensor, geometry, /*is_written_back=*/false);
      new_view.lead.push_back(row);
      storage_step->writable = std::exchange(ancestor.geometry, row->after);
    }
  }
  Step& step = *new_view.step;
  new_view.kept = ancestor.depth;
  step.before = std::move(ancestor.geometry);
  step.after = std::move(geometry);
  step.hides_gradient = ancestor.hides_gradient;
  step.located = is_located(tensor);
  step.can_replay = !step.before.symbolic() && !step.after.symbolic();
  return new_view;
}

// PyTorch copies the chain for each view, and a write goes back through every link. So a long
// run of views becomes the one view of the storage that it amounts to.
void shorten_chain(const Tensor& tensor) {
  constexpr size_t longest_run = 16;
  Wrapper& wrapper = wrapper_of(tensor);
  Chain& chain = chain_of(wrapper);
  if (chain.size() < longest_run || !under_transform() || !last_step(wrapper)) return;
  size_t kept = chain.size();
  while (kept > 0 && as_step(chain[kept - 1]) && as_step(chain[kept - 1])->is_just_geometry())
    --kept;
  while (kept < chain.size() && may_repeat(as_step(chain[kept])->before)) ++kept;
  if (chain.size() - kept < longest_run) return;
  const Step &first = *as_step(chain[kept]), &last = *as_step(chain.back());
  if (!covers(first.before, last.after)) return;
  const auto step = std::make_shared<StorageStep>();
  step->before = first.before;
  step->after = last.after;
  step->root = first.root;
  chain.resize(kept);
  chain.push_back(step);
}

// Whether an operator may address the storage of the value as if it were eager's.
// A derivative through a view of the root would lose what lies outside that view.
bool value_has_eager_storage(const Tensor& tensor) {
  if (!is_functional(tensor)) return true;
  Wrapper& wrapper = wrapper_of(tensor);
  const Tensor& value = synced(tensor);
  return geometry_of(tensor).describes(value) &&
         (chain_of(wrapper).empty() ||
          (share_storage(value, root_value(wrapper)) && !is_transformed(value)));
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

}  // namespace
}  // namespace GENERATED::detail
