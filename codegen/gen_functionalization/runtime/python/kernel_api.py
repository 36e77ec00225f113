"""What every generated module calls. It needs torch, and never the generator."""

from . import release as release
from .compat.operators import find
from .core.kernel_helpers import (
    by_item,
    copy_of_reshape,
    copy_of_view,
    dtype_or,
    given_or,
    writes_any,
)
from .core.out_forms import stored, with_dtype_of, with_shape_of
from .custom_ops.module_library import ModuleLibrary as Library
from .custom_ops.registration import register

__all__ = [
    "Library",
    "by_item",
    "copy_of_reshape",
    "copy_of_view",
    "dtype_or",
    "find",
    "given_or",
    "register",
    "stored",
    "with_dtype_of",
    "with_shape_of",
    "writes_any",
]
