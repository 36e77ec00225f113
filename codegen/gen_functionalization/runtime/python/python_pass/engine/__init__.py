"""Aliases, view steps and write-back."""
