// Eager's checks of a written tensor against its result, itself and the other arguments.
#pragma once

#include <ATen/ops/isin.h>

#include "../core/writes.h"

namespace GENERATED {
namespace detail {
namespace {

void check_dtype(const OperatorHandle& op, const Tensor& target, const Tensor& value,
                 Dtype policy) {
  const bool is_truth = target.scalar_type() == at::kBool || target.scalar_type() == at::kByte;
  if (policy == Dtype::truth && is_truth) return;
  TORCH_CHECK(policy != Dtype::same && policy != Dtype::truth, op.operator_name(),
              ": Expected out tensor to have dtype ", value.dtype(), ", but got ", target.dtype(),
              " instead");
  TORCH_CHECK(policy == Dtype::any || c10::canCast(value.scalar_type(), target.scalar_type()),
              "result type ", value.scalar_type(), " can't be cast to the desired output type ",
              target.scalar_type());
}

// A result elsewhere is no fault if a backend's fallback left it there, or if only
// numbers on the CPU went into it.
void check_device(const Frame& frame, const Tensor& out, const Tensor& value) {
  const c10::Device device = out.device();
  if (value.device() == device) return;
  bool any_here = false, any_elsewhere = false;
  for (size_t position = 0; position < frame.count; ++position) {
    if (is_written(frame.op.schema().arguments()[position])) continue;
    each_tensor(frame[position], [&](const Tensor& input) {
      if (input.dim() > 0 || !input.is_cpu())
        (input.device() == device ? any_here : any_elsewhere) = true;
    });
  }
  TORCH_CHECK(any_here || !any_elsewhere, frame.op.operator_name(),
              ": Expected out tensor to have device ", value.device(), ", but got ", device,
              " instead");
}

// A size that depends on data gets a check at run time.
void check_shape(const Tensor& target, const Tensor& value) {
  const auto own = target.sym_sizes(), wanted = value.sym_sizes();
  const bool agree = std::equal(
      own.begin(), own.end(), wanted.begin(), wanted.end(), [](const SymInt& a, const SymInt& b) {
        return known_equal(a, b) || a.sym_eq(b).expect_true(__FILE__, __LINE__);
      });
  TORCH_CHECK(agree, "output with shape ", own, " doesn't match the broadcast shape ", wanted);
}

void check_distinct_elements(const Tensor& target) {
  if (!is_strided(target) || known_contiguous(target)) return;
  TORCH_CHECK(
      !geometry_of(target).is_broadcast(),
      "unsupported operation: more than one element of the written-to tensor refers to a single "
      "memory location. Please clone() the tensor before performing the operation.");
}

// Eager accepts overlapping windows, and its result depends on the order of its loops.
void refuse_windows(const OperatorHandle& op, const Tensor& target) {
  if (!is_strided(target) || known_contiguous(target)) return;
  const Geometry geometry = geometry_of(target);
  TORCH_CHECK(
      !geometry.concrete() || !may_repeat(geometry), op.operator_name(),
      " cannot be functionalized on a tensor with internal overlap, where its result depends "
      "on the order of the writes. Please clone() the tensor before performing the operation.");
}

// Follows the root's element numbers down both chains, where geometry is unknown.
bool chains_meet(Wrapper& a, Wrapper& b) {
  const Geometry root(storage_of(a).base());
  if (!root.concrete()) return false;
  const Unobserved guard;
  const Tensor numbers = counting(root.numel(), at::kCPU).view_symint(root.sizes);
  try {
    return at::isin(replayed(numbers, chain_of(a)), replayed(numbers, chain_of(b)))
        .any()
        .item()
        .toBool();
  } catch (const c10::Error&) {
    return false;  // a view that changes the dtype cannot carry numbers
  }
}

bool truly_overlap(const Tensor& a, const Tensor& b) {
  const Geometry in_a = geometry_of(a), in_b = geometry_of(b);
  if (!in_a.strided || in_a.is_empty() || in_b.is_empty()) return false;
  const bool has_one_root = share_storage(a, b);
  if (has_one_root && chain_of(wrapper_of(a)) == chain_of(wrapper_of(b))) return true;
  if (!is_located(a) || !is_located(b))
    return !has_one_root || chains_meet(wrapper_of(a), wrapper_of(b));
  if (in_a.concrete() && in_b.concrete()) return share_elements(in_a, in_b);
  return in_a.dtype == in_b.dtype && in_a.is_contiguous() && in_b.is_contiguous() &&
         TORCH_GUARD_OR_FALSE(in_a.offset.sym_lt(in_b.offset + in_b.numel())) &&
         TORCH_GUARD_OR_FALSE(in_b.offset.sym_lt(in_a.offset + in_a.numel()));
}

// Eager compares only tensors without gaps, and may allow the very same elements.
bool eager_sees_overlap(const Tensor& target, const Tensor& input, bool allows_same) {
  if (target.is_same(input)) return !allows_same;
  if (!is_located(target) || !is_located(input)) return false;
  // Under vmap, eager does not look.
  if (!share_storage(target, input) && !batch_dims_of(wrapper_of(target).value()).empty())
    return false;
  const Geometry a = geometry_of(target), b = geometry_of(input);
  if (!a.concrete() || !b.concrete() || !a.is_dense() || !b.is_dense()) return false;
  if (!ranges_meet(bytes_of(a), bytes_of(b))) return false;
  return !(allows_same && bytes_of(a) == bytes_of(b) && known_equal(a.strides, b.strides));
}

void check_against_input(const Tensor& target, const Tensor& input, Overlap policy) {
  TORCH_CHECK(
      !is_functional(input) || eager_storage_id(target) != eager_storage_id(input) ||
          !eager_sees_overlap(target, input, policy != Overlap::disjoint),
      "unsupported operation: some elements of the input tensor and the written-to tensor refer to "
      "a single memory location. Please clone() the tensor before performing the operation.");
}

void refuse_shared_targets(const OperatorHandle& op, c10::ArrayRef<Tensor> targets) {
  std::unordered_map<const void*, Tensors> by_storage;
  for (const Tensor& target : targets) {
    Tensors& others = by_storage[eager_storage_id(target)];
    for (const Tensor& other : others) {
      TORCH_CHECK(!truly_overlap(target, other), op.operator_name(),
                  " cannot be functionalized when tensors that it writes to overlap. "
                  "Please clone() one of them before performing the operation.");
    }
    others.push_back(target);
  }
}

// Eager reads a single number from another device at once, and fills the target with it.
bool stores_a_number(const Frame& frame, const Tensor& target) {
  if (frame.count != 2 || !frame[1].isTensor()) return false;
  const Tensor& source = frame[1].toTensor();
  return source.dim() == 0 && source.device() != target.device();
}

}  // namespace
}  // namespace detail

void Call::check(Overlap policy, Positions targets) {
  using namespace detail;
  c10::SmallVector<Tensor, 2> written;
  for (const int position : targets) {
    each_tensor(frame_[position], [&](const Tensor& target) {
      if (is_functional(target)) written.push_back(target);
    });
  }
  if (written.size() > 1) refuse_shared_targets(frame_.op, written);
  frame_.fills = policy == Overlap::fill || (policy == Overlap::store && written.size() == 1 &&
                                             stores_a_number(frame_, written[0]));
  frame_.may_read_target = policy == Overlap::unchecked;
  if (frame_.fills) return;
  for (const Tensor& target : written) {
    // Eager returns at once from a copy onto itself.
    if (policy == Overlap::copy && frame_[1].isTensor() && target.is_same(frame_[1].toTensor()))
      continue;
    check_distinct_elements(target);
    if (policy == Overlap::store) continue;
    if (policy != Overlap::copy) refuse_windows(frame_.op, target);
    if (policy == Overlap::unchecked) continue;
    for (size_t position = 0; position < frame_.count; ++position) {
      if (std::find(targets.begin(), targets.end(), position) != targets.end()) continue;
      each_tensor(frame_[position],
                  [&](const Tensor& input) { check_against_input(target, input, policy); });
    }
  }
}

}  // namespace GENERATED
