"""Where the OpInfo sweep may differ from eager: `"OP [FORM [MODE]]"`, and the cause."""

import torch

_CONCATENATIONS = [
    "cat",
    "_chunk_cat",
    "stack",
    "column_stack",
    "hstack",
    "vstack",
    "dstack",
]

_OUTSIDE = "eager drops the gradient of what lies outside its argument"

OF_EVERY_WAY_IN = {
    **{f"{op} out_integer": "eager's error is a TypeError" for op in _CONCATENATIONS},
    "torch._scaled_mm_v2 out_integer": "eager's error is a ValueError",
    "gather error_inputs": "eager refuses an out that overlaps the index only once it is resized",
    "narrow_copy out_strided": "eager ignores the strides of out",
    "nn.functional.avg_pool3d out_strided": "eager ignores the strides of out",
}
if torch.__version__ < "2.14":
    OF_EVERY_WAY_IN["torch._scaled_mm_v2 out_wider"] = "eager's error is a ValueError"

GAPS = {
    "python": OF_EVERY_WAY_IN
    | {
        "as_strided view_gradients": _OUTSIDE,
        "as_strided.partial_views view_gradients": _OUTSIDE,
        "matmul out_strided": "under a mode it folds its batch, and so raises, as eager does when it folds",
    },
    "cpp": OF_EVERY_WAY_IN
    | {
        **{
            f"{op} {form}_gradients": _OUTSIDE
            for op in ("as_strided", "as_strided.partial_views")
            for form in ("view", "inplace")
        },
        **{
            f"{op} view_gradients": "eager's autograd misses a write to one of its results"
            for op in ("unsafe_split", "unsafe_chunk")
        },
        "matmul out_strided": "eager raises only if it folds the batch, which strides decide",
        "as_strided.partial_views write_through": "it writes outside its input, which is refused",
        "kron function_on_view mutations_and_views": "eager refuses a view for its strides",
        "native_group_norm function_on_view mutations_and_views": "eager refuses an input that is not contiguous",
    },
}
GAPS["register"] = GAPS["python"]  # it hands torch.func.functionalize over to the pass
