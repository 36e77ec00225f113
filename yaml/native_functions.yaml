# The example library. examples/custom_ops/ implements it, and generated/example/ is its output.

# Kernels in C++.
- func: example::kv_cache_write(Tensor(a!) keys, Tensor(b!) values, Tensor key, Tensor value, Tensor slots) -> ()
- func: example::rms_norm(Tensor! out, Tensor x, Tensor? weight=None, float eps=1e-6) -> ()
- func: example::split_heads(Tensor(a) x, int heads) -> Tensor(a)
  functionalize:
    decomposition: x.unflatten(-1, (heads, -1)).transpose(-3, -2)

# Kernels in Python.
- func: example::scale_(Tensor(a!) self, float factor) -> Tensor(a!)

# The views that TorchScript's decompositions of batch norm and layer norm use.
- func: example::_ncf_unsqueeze(Tensor(a) self, int ndim) -> Tensor(a)
  functionalize:
    decomposition: self.view(1, self.shape[0], *[1] * (ndim - 2))
- func: example::_ncf_view(Tensor(a) self, int[] input_shape, int normalized_ndim) -> Tensor(a)
  functionalize:
    decomposition: >-
      self.view([*input_shape[: len(input_shape) - normalized_ndim], *[1] * normalized_ndim])
