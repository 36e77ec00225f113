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


def near_miss(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is a slip for, where it might also be someone else's word.

    So it is stricter than `suggest`: case and punctuation are free, and beyond that a
    choice may be one keystroke away, or two if it is long.
    """
    typed = letters_of(word)
    found = []
    for choice in choices:
        meant = letters_of(choice)
        is_short = len(meant) <= 5
        # `more` is a word of its own, and no slip for `core`.
        starts_apart = typed[:1] != meant[0] and typed != meant[1:]
        most = 0 if is_short and starts_apart else 1 + (len(meant) > 8)
        is_shuffled = is_short and sorted(typed) == sorted(meant)
        for edits in range(most + 1):
            if is_shuffled or _is_within(edits, typed, meant):
                found.append((typed != meant, edits, choice))
                break
    return min(found)[-1] if found else None


def letters_of(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))


def _is_within(edits: int, one: str, other: str) -> bool:
    """An edit adds, drops or changes a letter, or swaps two neighbours."""
    if edits == 0 or abs(len(one) - len(other)) > edits:
        return one == other
    while one and one[0] == other[:1]:
        one, other = one[1:], other[1:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(edits - 1, *rest) for rest in rests)
