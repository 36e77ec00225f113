"""{path: text} -> disk, and the comparison of the two."""
