"""Whole graphs: `export`, `backend` and `reinplace`."""
