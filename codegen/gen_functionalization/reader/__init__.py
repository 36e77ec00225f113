"""YAML layouts and rules files -> declarations that know their position."""
