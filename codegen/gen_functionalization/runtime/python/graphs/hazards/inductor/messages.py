"""The sentence for each kind of hazard."""

from __future__ import annotations

from torch import fx

from ..accesses import Hazard, hazard_at

_MESSAGES = {
    "folding": "Inductor drops this operation as a no-op, so the result would share memory"
    " with an input or with another result.",
    "overwritten": "Inductor may leave this value in the memory of an input, and overwrite"
    " that input while the value is still needed.",
    "reads target": "Inductor may do this write in place, although its value reads the"
    " target at other positions.",
    "misplaced": "Inductor may lay out what this operator writes to otherwise than it"
    " assumes, and then writes to the wrong elements.",
    "fallback": "Inductor has no kernels for this dtype. It may do this write in place,"
    " and then read the target too early or too late.",
    "expanded": "Inductor folds the target of this write to an expanded tensor, and then"
    " writes to its repeated elements.",
    "masked": "Inductor may do this masked write before an earlier write to its target,"
    " or before an earlier read of it.",
    "late read": "Inductor may compute this after a custom operator has overwritten what"
    " it reads.",
    "offset": "This uses a view at a symbolic offset, which Inductor takes for 0.",
    "copy": "Inductor would copy all of a large input for this write to a part of it.",
}


def hazard(node: fx.Node, kind: str) -> Hazard:
    return hazard_at(node, kind, _MESSAGES[kind])
