"""Inputs, results, and captured and escaped tensors."""
