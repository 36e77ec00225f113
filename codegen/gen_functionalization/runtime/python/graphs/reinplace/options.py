"""What a whole run of `reinplace` is for."""

from __future__ import annotations

from typing import NamedTuple

from .table import Table


class Options(NamedTuple):
    table: Table
    # Whether autograd may record the graph, and whether it was on when `reinplace` was called.
    may_record: bool
    is_grad_enabled: bool
    # Whether backward must work even where eager's own write would spoil it.
    keeps_backward: bool = False
    for_inductor: bool = False
    for_export: bool = False
