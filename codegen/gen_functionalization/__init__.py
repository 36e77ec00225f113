"""Generate PyTorch functionalization kernels from operator schemas."""
