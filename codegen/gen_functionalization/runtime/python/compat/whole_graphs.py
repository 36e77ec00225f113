"""Export and autocast, as `reinplace` needs them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from .bindings import _C

is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled


def without_effect_tokens(program: Any) -> Any:
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    if not program.graph_signature.input_tokens:
        return program
    return _remove_effect_tokens(copy.deepcopy(program))
