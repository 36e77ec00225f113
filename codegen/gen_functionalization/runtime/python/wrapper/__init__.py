"""`ctx` over PyTorch's FunctionalTensorWrapper."""
