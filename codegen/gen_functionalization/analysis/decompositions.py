"""Check a `decomposition` rule: one Python expression over the operator's arguments."""

from __future__ import annotations

import ast
import builtins

from ..schema.model import Schema
from .catalog import RuleError


def checked_decomposition(schema: Schema, text: str) -> str:
    """The expression in a canonical spelling."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
        compile(tree, "<decomposition>", "eval")
        spelled = ast.unparse(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise RuleError(
            f"the decomposition of {schema.name} is no Python expression: {error}",
            "write one expression, such as `self.view(-1, n).t()`",
        ) from None
    arguments = [a.name for a in schema.arguments]
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    known = {"torch", *arguments, *vars(builtins)}
    known |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    known |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    for node in names:
        if node.id not in known:
            raise RuleError(
                f"the decomposition of {schema.name} uses the unknown name `{node.id}`",
                f"it may use torch, Python's builtins and the arguments: {', '.join(arguments)}",
            )
    return spelled
