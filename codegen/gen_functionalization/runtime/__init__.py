"""The mechanics of the kernels, in both languages. They are copied beside the output."""
