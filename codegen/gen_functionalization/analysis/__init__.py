"""Declarations -> one Plan, with a reason for each decision."""
