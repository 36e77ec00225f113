// The value and eager's geometry of a functional tensor, which shares a storage with its aliases.
#pragma once

#include "steps.h"

namespace GENERATED::detail {
namespace {

// Whether every in-place view has a kernel of this library. PyTorch's own kernels
// for them would leave a wrapper's own sizes and strides stale.
bool has_all_in_place_views = false;

// What PyTorch's storage does not record. All libraries read it: see `kProtocolVersion`.
struct Notes {
  Tensor input;
  Tensor alias_of_input;  // stays on its memory, where set_ has taken the input elsewhere
  std::shared_ptr<void> shared_input;  // its place in the caller's memory
  std::shared_ptr<void> item;          // the number that item() gave a tracer
  std::optional<Geometry> root;        // eager's, once the value of the root has had another
  size_t unwritten_generation = 0;
  bool is_result = false;            // of an operator, although Python knows its value
  bool is_traced_with_grad = false;  // so a later run of the graph may record its history
  bool is_detached = false;          // by detach_(), while it had aliases
  bool has_grown = false;
  bool sizes_vary = false;              // as for a step
  std::vector<WeakImpl> strided_views;  // those with a step that `needs_eager_strides`
  std::optional<WeakImpl> last_written_view;
};

inline Notes* notes_of(SharedStorage& storage, bool create = false) {
  return attachment<Notes>(storage, protocol->destroy_notes, create);
}

bool was_written(SharedStorage& storage) {
  const Notes* notes = notes_of(storage);
  return storage.generation() > (notes ? notes->unwritten_generation : 0);
}

inline bool sizes_vary(const Tensor& tensor) {
  const Notes* notes = is_functional(tensor) ? notes_of(storage_of(wrapper_of(tensor))) : nullptr;
  return notes && notes->sizes_vary;
}

// The caller's tensor that the storage began as, if any. Only the caller's tensors
// have a Python object, unless a tracer has seen the others.
Tensor possible_input(SharedStorage& storage) {
  const Notes* notes = notes_of(storage);
  if (notes && (notes->input.defined() || notes->is_result)) return notes->input;
  return storage.generation() == 0 && is_known_to_python(storage.base()) ? storage.base()
                                                                         : Tensor();
}

// For a value that a kernel has made, and that a tracer may have shown to Python.
void note_result(Wrapper& wrapper) {
  if (Notes* notes = notes_of(storage_of(wrapper), /*create=*/is_known_to_python(wrapper.value())))
    notes->is_result = true;
}

// To be called before the root gets another value.
void note_input(SharedStorage& storage) {
  Tensor input =
      storage.generation() == 0 && under_transform() ? possible_input(storage) : Tensor();
  if (Notes* notes = input.defined() ? notes_of(storage, /*create=*/true) : nullptr)
    notes->input = std::move(input);
}

// The same for all tensors that are on one storage in eager.
const void* eager_storage_id(const Tensor& tensor) {
  if (!is_functional(tensor)) return storage_id(innermost(tensor));
  const Tensor input =
      under_transform() ? possible_input(storage_of(wrapper_of(tensor))) : Tensor();
  const void* id = input.defined() ? storage_id(innermost(input)) : nullptr;
  return id ? id : storage_id(tensor);
}

// How far a write that autograd does not see must be kept from a graph's gradient.
InGraphs in_graphs(SharedStorage& storage) {
  if (!has_proxy_mode()) return InGraphs::never;
  const Notes* notes = notes_of(storage);
  return notes && notes->is_traced_with_grad ? InGraphs::always : InGraphs::if_tracked;
}

Step* last_step(Wrapper& wrapper) {
  const Chain& chain = chain_of(wrapper);
  Step* step = chain.empty() ? nullptr : as_step(chain.back());
  // Another library's out= kernel may have resized the tensor.
  return step && step->after.strided && known_equal(step->after.sizes, wrapper.value().sym_sizes())
             ? step
             : nullptr;
}

// A view that reports eager's strides and offset, whatever its value has.
class ViewWrapper final : public StridedWrapper {
 public:
  using StridedWrapper::StridedWrapper;

  void forget_meta() { meta_.reset(); }

 private:
  const Tensor& stand_in() const override {
    const Step* step = last_step(const_cast<ViewWrapper&>(*this));
    if (step == nullptr || step->after.describes(value())) return value();
    if (!meta_.defined()) meta_ = step->after.as_meta();
    return meta_;
  }

  mutable Tensor meta_;
};

// Eager's geometry of the tensor, or null if it is what the tensor reports.
const Geometry* recorded_geometry(const Tensor& tensor) {
  if (!is_functional(tensor)) return nullptr;
  Wrapper& wrapper = wrapper_of(tensor);
  if (const Step* step = last_step(wrapper)) return &step->after;
  const Notes* notes = chain_of(wrapper).empty() ? notes_of(storage_of(wrapper)) : nullptr;
  const bool is_noted = notes && notes->root && known_equal(notes->root->sizes, tensor.sym_sizes());
  return is_noted ? &*notes->root : nullptr;
}

Geometry geometry_of(const Tensor& tensor) {
  const Geometry* recorded = recorded_geometry(tensor);
  return recorded ? *recorded : Geometry(tensor);
}

void note_root(SharedStorage& storage, const Geometry& geometry) {
  if (Notes* notes = notes_of(storage, /*create=*/true)) notes->root = geometry;
}

// Whether geometry_of(tensor) can be compared with that of the tensor's aliases.
bool is_located(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (chain_of(wrapper).empty()) return true;
  const Step* step = last_step(wrapper);
  return step ? step->located : reapplies_views();
}

// Makes the wrapper report `geometry`. PyTorch's class does so from its own fields,
// until PyTorch next brings it up to date.
void present(Wrapper& wrapper, const Geometry& geometry) {
  if (!geometry.strided) return;
  if (chain_of(wrapper).empty() && !geometry.describes(wrapper.value()))
    note_root(storage_of(wrapper), geometry);
  wrapper.set_sizes_and_strides(geometry.sizes, geometry.strides, geometry.offset);
  bool uses_own_fields = has_all_in_place_views && !geometry.describes(wrapper.value());
  if (auto* view = dynamic_cast<ViewWrapper*>(&wrapper)) {
    view->forget_meta();
    uses_own_fields = uses_own_fields && chain_of(wrapper).empty();
  }
  report_own_strides(wrapper, uses_own_fields);
}

Tensor replayed(Tensor value, c10::ArrayRef<Link> chain) {
  for (const Link& link : chain) value = own_of(link).forward(value);
  return value;
}

// Applies the pending writes, and returns the value that all views are taken of.
const Tensor& root_value(Wrapper& wrapper) {
  SharedStorage& storage = storage_of(wrapper);
  if (!pending_updates(storage).empty()) storage.apply_updates();
  return storage.base();
}

// The value of the tensor as a view of the latest root.
const Tensor& synced(const Tensor& tensor) {
  Wrapper& wrapper = wrapper_of(tensor);
  if (is_stale(wrapper)) {
    const SkipFunctionalize guard;
    const Geometry geometry = geometry_of(tensor);
    set_value(wrapper, replayed(root_value(wrapper), chain_of(wrapper)));
    mark_up_to_date(wrapper);
    if (!is_strided(wrapper.value()) || !known_equal(geometry.sizes, wrapper.value().sym_sizes())) {
      present(wrapper, Geometry(wrapper.value()));
    } else if (typeid(wrapper) != typeid(ViewWrapper) && !geometry.describes(wrapper.value())) {
      present(wrapper, geometry);
    }
  }
  return wrapper.value();
}

// Gives the tensor a storage of its own. Its views stay on the old one.
void start_afresh(Wrapper& wrapper, const Tensor& value) {
  set_value(wrapper, value);
  reset_storage(wrapper);
  note_result(wrapper);
  present(wrapper, Geometry(value));
}

}  // namespace
}  // namespace GENERATED::detail
