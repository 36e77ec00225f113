# What aten's schemas cannot say. docs/rules.md describes each key.
# The other aten_*.yaml files hold the rows that are derived by running eager.
version: 1
rules:
  # Inverses of views.
  - ops: [alias, _fw_primal, _make_dual, lift_fresh]
    inverse: identity
  - op: detach
    inverse: detach
  - ops: [squeeze, squeeze.dim, squeeze.dims, unsqueeze]
    inverse: reshape
  - ops: [view, _test_autograd_multiple_dispatch_view]
    inverse: reshape
    layout: contiguous
  - op: view.dtype
    inverse: reinterpret
    layout: contiguous
  - op: permute
    inverse: unpermute
  - op: t
    inverse_view: t
  - op: transpose.int
    inverse_view: transpose.int
  - op: _conj
    inverse_view: _conj
  - op: _neg_view
    inverse_view: _neg_view
  - op: view_as_real
    inverse_view: view_as_complex
  - op: view_as_complex
    inverse_view: view_as_real
    layout: contiguous
  - op: select.int
    inverse: aten::select_scatter
  - op: slice.Tensor
    inverse: aten::slice_scatter
  - op: diagonal
    inverse: aten::diagonal_scatter
  - op: unbind.int
    inverse: select_piece
  - ops: [split.Tensor, split_with_sizes]
    inverse: slice_piece
  - ops: [expand, unfold]
    inverse: elements
  - ops: [as_strided, _reshape_alias, slice_inverse]
    inverse: storage
  # The parts of sparse and nested tensors.
  - ops:
      - _indices
      - _nested_get_values
      - _nested_view_from_buffer
      - _nested_view_from_jagged
      - _sparse_broadcast_to
      - _values
      - ccol_indices
      - col_indices
      - crow_indices
      - indices
      - row_indices
      - values
    inverse: none

  # Views whose schemas do not say so.
  - op: _unsafe_view
    view: view
  - op: unsafe_split.Tensor
    view: split.Tensor
  - op: unsafe_split_with_sizes
    view: split_with_sizes

  # Operators that act on storage. The resizes are tagged inplace_view, but may add elements.
  - op: resize_
    builtin: resize
    inplace_view: false
  - op: resize_as_
    builtin: resize_as
    inplace_view: false
  - op: set_
    builtin: set_empty
  - op: set_.source_Tensor
    builtin: set_tensor
  - ops: [set_.source_Storage, set_.source_Storage_storage_offset]
    builtin: set_storage
  - ops: [lift, lift_fresh]
    builtin: lift
  - ops: [as_strided_copy, _reshape_alias_copy]
    builtin: storage_copy
  - op: as_strided_scatter
    builtin: storage_scatter
  - ops:
      - _assert_tensor_metadata
      - _has_same_storage_numel
      - _new_zeros_with_same_feature_meta
      - is_set_to
    builtin: layout_query

  # Mutations that the schemas leave out.
  - ops: [native_batch_norm, native_batch_norm.out]
    mutates: [running_mean, running_var]
    mutates_when: training
    functional: _native_batch_norm_legit_functional
  - ops: [cudnn_batch_norm, cudnn_batch_norm.out]
    mutates: [running_mean, running_var]
    mutates_when: training
    functional: _batch_norm_with_update_functional
    renames: [exponential_average_factor as momentum, epsilon as eps]
  - ops: [miopen_batch_norm, miopen_batch_norm.out]
    mutates: [running_mean, running_var]
    mutates_when: training
    functional: _native_batch_norm_legit_functional
    renames: [exponential_average_factor as momentum, epsilon as eps]
  - ops:
      - batch_norm_gather_stats
      - batch_norm_gather_stats.out
      - batch_norm_gather_stats_with_counts
      - batch_norm_gather_stats_with_counts.out
      - batch_norm_update_stats
      - batch_norm_update_stats.out
    mutates: [running_mean, running_var]

  # Its annotation only keeps compilers from removing the call.
  - op: record_stream
    mutates: []

  # Functional forms under another name, or with their arguments in another order.
  - op: polygamma_
    functional: polygamma
  - op: _cummax_helper
    functional: cummax
  - op: _cummin_helper
    functional: cummin
  - op: adaptive_avg_pool3d_backward.grad_input
    functional: _adaptive_avg_pool3d_backward

  # Writes that do not depend on what the target held.
  - op: copy_
    broadcasts_copy: true
    dtype: any
    overlap: copy
  - op: _foreach_copy_
    dtype: any
    overlap: copy
  - ops:
      - _foreach_zero_
      - fill_.Scalar
      - index_fill_.int_Scalar
      - index_fill_.int_Tensor
      - masked_fill_.Scalar
      - masked_fill_.Tensor
      - zero_
    overlap: fill
  - op: fill_.Tensor
    overlap: store

  # Eager takes a wider out for complex inputs only, which no policy can say.
  - op: abs.out
    dtype: same

  # It adds in the dtype of out, which only rounding tells from a cast.
  - op: nansum.out
    takes_dtype: self

  # In-place operators that may change the shape.
  - ops: [_resize_output_, addbmm_]
    resizes: true

  # One factor for each tensor of the lists.
  - ops: [_foreach_addcdiv_.Tensor, _foreach_addcmul_.Tensor]
    itemwise: [scalars]
