"""What a misspelt word may have meant."""

from __future__ import annotations

from collections.abc import Iterable


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    """A remedy that names the nearest choices, if any is near."""
    from difflib import get_close_matches

    spellings = {choice.lower(): choice for choice in sorted(choices)}
    near = get_close_matches(word[:200].lower(), spellings, n=3, cutoff=0.7)
    if not near:
        return otherwise
    return f"did you mean {' or '.join(f'`{spellings[n]}`' for n in near)}?"
