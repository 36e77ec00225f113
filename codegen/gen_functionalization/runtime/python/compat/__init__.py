"""All that is private to PyTorch, and all that differs between its releases.

Other rooms use `op._schema` and `tensor._version`, and nothing else that is private.
"""
