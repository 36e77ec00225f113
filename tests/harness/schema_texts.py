"""Hypothesis strategies for schema text, well formed and nearly so."""

from hypothesis import strategies as st

_BASES = [
    "Tensor",
    "Tensor",
    "Tensor",
    "int",
    "SymInt",
    "float",
    "bool",
    "str",
    "Scalar",
    "ScalarType",
    "Device",
    "Layout",
    "MemoryFormat",
    "Generator",
    "SymBool",
    "complex",
    "Any",
    "Storage",
    "Stream",
    "None",
    "DeviceIndex",
]
_ALIASES = ["!", "( a )", "( a ! )", "( a1 ! )", "( a | b )", "( a -> * )", "( * )"]
_DEFAULTS = [
    *[
        "0",
        "1",
        "-1",
        "007",
        "0x10",
        "0x1e",
        "1E3",
        "1.5",
        "1.",
        ".5",
        "1e-05",
        "-2e3",
        "2j",
        "9223372036854775808",
    ],
    *[
        "True",
        "False",
        "None",
        "true",
        "Mean",
        "long",
        "float32",
        "strided",
        "contiguous_format",
    ],
    *("[ ]", "[ 1 ]", "[ 1 , -2 ]", "[ 1.5 ]", "[ True , False ]", "[ None ]"),
    *("''", "'a'", '"cpu"', r'"\"\\"', r"'\n\101'", r'"\x41"', "'*/{{,)#'"),
]
_NAMES = ["self", "x", "y", "out", "dim", "from", "lambda", "ctx", "in", "_a", "Tensor"]
_STRAY = [
    *[
        "(",
        ")",
        "[",
        "]",
        ",",
        "*",
        "!",
        "?",
        "=",
        "->",
        ".",
        "::",
        "|",
        "a",
        "1",
        "'",
        "Tensor",
        "-",
        "...",
        "#",
    ],
    "\u2192",
]


@st.composite
def _types(draw, depth=0):
    if depth < 2 and draw(st.integers(0, 11)) == 0:
        first, second = draw(_types(depth + 1)), draw(_types(depth + 1))
        shapes = [f"( {first} , {second} )", f"Dict ( str , {first} )"]
        words = [draw(st.sampled_from(shapes))]
    else:
        words = [draw(st.sampled_from(_BASES))]
    for suffix in [
        "",
        *draw(
            st.lists(st.sampled_from(["?", "[ ]", "[ 2 ]"]), max_size=2, unique=True)
        ),
    ]:
        words.append(suffix)
        if depth == 0 and suffix != "?" and draw(st.integers(0, 3)) == 0:
            words.append(draw(st.sampled_from(_ALIASES)))
    return " ".join(words)


@st.composite
def _token_lists(draw):
    arguments = []
    for name in draw(st.lists(st.sampled_from(_NAMES), max_size=4, unique=True)):
        if draw(st.integers(0, 5)) == 0:
            arguments.append("*")
        has_default = draw(st.integers(0, 2)) == 0
        default = f"= {draw(st.sampled_from(_DEFAULTS))}" if has_default else ""
        arguments.append(f"{draw(_types())} {name} {default}")
    named = st.tuples(_types(), st.sampled_from(["", "", "out"])).map(" ".join)
    returns = draw(st.lists(named, max_size=2))
    results = " , ".join(returns)
    if len(returns) != 1 or draw(st.booleans()):
        results = f"( {results} )"
    name = draw(st.sampled_from(["f", "ns :: f_", "ns :: f . out", "__and__ . Tensor"]))
    return f"{name} ( {' , '.join(arguments)} ) -> {results}".split()


@st.composite
def schema_texts(draw, damaged=False):
    """Spaced freely or as usual. With `damaged`, a token is lost, added or replaced."""
    tokens = draw(_token_lists())
    if damaged:
        at = draw(st.integers(0, len(tokens) - 1))
        stray = draw(st.lists(st.sampled_from(_STRAY), max_size=1))
        tokens[at : at + draw(st.integers(0, 1))] = stray
    is_free = draw(st.booleans())
    text = ""
    for token in tokens:
        is_word = token[0].isalnum() or token[0] == "_"
        needs_space = is_word and (text[-1:].isalnum() or text[-1:] == "_")
        if is_free:
            space = draw(st.sampled_from(["", " ", "  ", "\t"])) if text else ""
        else:
            follows_type = is_word and text.endswith((")", "]", "?", "!"))
            space = " " * (token == "->" or text.endswith((",", "->")) or follows_type)
        text += (space or " " * needs_space) + token
    return text
