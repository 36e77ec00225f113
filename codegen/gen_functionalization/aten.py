"""The generated module for the installed PyTorch's operators, with no generation step.

Its code runs in this namespace, so each name pickles as one of this module's.
"""

from .aten_cache import compiled_kernels as _compiled_kernels

exec(_compiled_kernels())
