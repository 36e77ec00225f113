"""What the pass and `register()` share: the table of kernels, and the rules of a write."""
