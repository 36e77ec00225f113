"""What to render."""

from ..config import EmitOptions, Language

__all__ = ["EmitOptions", "Language"]
