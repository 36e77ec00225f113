"""Variants and their derivatives; `register()` and its undoing."""
