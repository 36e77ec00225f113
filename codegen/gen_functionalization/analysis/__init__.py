"""Declarations -> one Plan, with a reason for each decision."""

from .planner import analyze

__all__ = ["analyze"]
