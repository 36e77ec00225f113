"""What PyTorch's own functionalization cannot be trusted with, and why.

`replay` finds what a graph does to each storage, `rules` says what of that is safe, and
`findings` applies them. `inductor` watches the graph that Inductor is about to re-inplace.
"""

from .accesses import Hazard
from .findings import Findings, look

__all__ = ["Findings", "Hazard", "look"]
