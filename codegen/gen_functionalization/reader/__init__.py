"""YAML layouts and rules files -> declarations that know their position."""

from .inputs import read_inputs

__all__ = ["read_inputs"]
