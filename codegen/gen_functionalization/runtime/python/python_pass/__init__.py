"""The Python pass. docs/architecture.md says how its parts fit together."""
