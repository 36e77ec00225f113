# Kernels of a backend that `refunctionalize` replaces.
version: 1
rules:
  # Lazy serves these with functionalize_aten_op. That helper runs the Meta kernel, which
  # may compute no values (pixel_shuffle), and lets composites through (linalg_pinv).
  - refunctionalize: [Lazy]
    ops:
      - _trilinear
      - block_diag
      - diag_embed
      - diagonal_backward
      - linalg_pinv.atol_rtol_tensor
      - narrow_copy
      - new_empty_strided
      - pixel_shuffle
      - pixel_unshuffle
      - select_backward
      - slice_backward
