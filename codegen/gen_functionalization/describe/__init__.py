"""A Plan in words and in JSON, for `list`, `explain` and `diff`."""
