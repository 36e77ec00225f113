"""torchgen's functionalization step alone: parse, emit C++, write nothing.

Run as a script, with the folder that holds native_functions.yaml.
"""

# mypy: ignore-errors
# torchgen ships no types.

import sys

from torchgen import gen
from torchgen import gen_functionalization_type as emit
from torchgen.model import NativeFunctionsGroup, NativeFunctionsViewGroup
from torchgen.selective_build.selector import SelectiveBuilder


def emitted_lines(folder: str) -> list[str]:
    functions, backends = gen.parse_native_yaml(
        f"{folder}/native_functions.yaml", f"{folder}/tags.yaml"
    )
    mutations = gen.get_grouped_native_functions(functions)
    views = gen.get_grouped_by_view_native_functions(functions)
    groups = [g for g in mutations if isinstance(g, NativeFunctionsGroup)]
    groups += [g for g in views if isinstance(g, NativeFunctionsViewGroup)]
    grouped = {f.func.name for group in groups for f in group.functions()}
    alone = [f for f in functions if f.func.name not in grouped]

    everything = SelectiveBuilder.get_nop_selector()
    composites = backends[gen.DispatchKey.CompositeImplicitAutograd]
    lines = []
    for each in [*groups, *alone]:
        lines += emit.gen_functionalization_definition(everything, each)
        lines += emit.gen_functionalization_registration(everything, each, composites)
    return lines


if __name__ == "__main__":
    assert emitted_lines(sys.argv[1])
