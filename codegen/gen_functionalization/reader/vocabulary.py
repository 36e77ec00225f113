"""The words of operator files: ours, PyTorch's, and those of backends."""

from __future__ import annotations

import re
from functools import lru_cache

from ..schema.tokens import word_set
from .tree import Mapping, Node, Scalar

RULES_KEY = "functionalize"
ENTRY_SHAPE = "an entry reads `- func: name(Tensor self) -> Tensor` or `- op: add.out`"

# The keys of an entry that we read, and the others of native_functions.yaml.
ENTRY_KEYS = word_set("autogen dispatch func functionalize op structured_delegate tags")
KNOWN_ENTRY_KEYS = ENTRY_KEYS | word_set(
    """category_override cpp_no_default_args device_check device_guard
    manual_cpp_binding precomputed python_module structured structured_inherits
    ufunc_inner_loop use_const_ref_for_mutable_tensors variants"""
)

# A backend's lists of operator names. Under another heading, words may be anything.
NAME_SECTIONS = word_set(
    "autograd custom custom_autograd full_codegen ir_gen official supported symint"
)
# `non_native` declares nodes of a lazy backend's graph, which are no operators.
IGNORED_SECTIONS = word_set("non_native unsupported")

# The tags that change a kernel.
TAGS = word_set("core inplace_view pointwise")
COMPOSITE_KEYS = word_set(
    """CompositeExplicitAutograd CompositeExplicitAutogradNonFunctional
    CompositeImplicitAutograd CompositeImplicitAutogradNestedTensor"""
)
DEVICE_KEYS = word_set(
    """CPU CUDA HIP HPU IPU Lazy MAIA MPS MTIA Meta PrivateUse1 PrivateUse2 PrivateUse3
    VE Vulkan XLA XPU"""
)
_KEY_PREFIX = re.compile(
    "^(Autocast|Autograd|Mkldnn|NestedTensor|Quantized|SparseCsr|Sparse)"
)


def is_dispatch_key(word: str) -> bool:
    return word in COMPOSITE_KEYS or _KEY_PREFIX.sub("", word) in DEVICE_KEYS


@lru_cache(maxsize=1024)
def unscoped_words(listed: str) -> frozenset[str]:
    """Tags or dispatch keys, also as code spells them: `torch.Tag.core`, `at::Tag::core`."""
    return frozenset(re.split(r"\.|::", word)[-1] for word in word_set(listed))


def naming_key(entry: Mapping) -> str | None:
    """The key that holds an entry's schema or name. Some backends write `schema:`."""
    return next((key for key in ("func", "op", "schema") if key in entry), None)


def naming_node(item: Node) -> Node:
    key = naming_key(item) if isinstance(item, Mapping) else None
    return item[key] if isinstance(item, Mapping) and key else item


def is_entry(node: Node) -> bool:
    if isinstance(node, Scalar):
        return "(" in node.value and "->" in node.value
    if not isinstance(node, Mapping):
        return False
    schema = node.get("schema")
    has_schema = isinstance(schema, Scalar) and is_entry(schema)
    return "func" in node or "op" in node or has_schema
