"""What is private to torch.export."""

from __future__ import annotations

from typing import Any

# For guards, which are text. A transform's wrapper, a subclass and a fake have no address.
IS_AUTOCAST_ON = "torch._C._is_any_autocast_enabled()"
HAS_ADDRESS = (
    "type({0}) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage({0})"
    " and not ({0}.is_meta or torch._is_functional_tensor({0})) and {0}.numel()"
)


def guards_of(program: Any) -> list[str]:
    """The program's own list of the expressions that `module()` checks."""
    return program._guards_code  # type: ignore[no-any-return]
