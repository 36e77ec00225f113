"""Show a small mutating program beside its functionalized graph."""

import inspect
import re
from itertools import zip_longest

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gen_functionalization.aten import functionalize


def program(x):
    y = x.clone()
    y[0].add_(1)
    y.t().mul_(2)
    x.sub_(y)
    return y


def main():
    functional = functionalize(program, remove="mutations_and_views")
    graph = make_fx(functional)(torch.ones(2, 2))
    code = re.sub(r";.*|torch\.ops\.|\.default", "", graph.code).strip()
    left = ["Program", "", *inspect.getsource(program).splitlines()]
    right = ["Graph, with no view and one write-back", "", *code.splitlines()]
    print()
    for source, traced in zip_longest(left, right, fillvalue=""):
        print(f"{source:<22}| {traced}".rstrip())

    eager_input, graph_input = torch.rand(2, 2).expand(2, 2, 2).clone()
    torch.testing.assert_close(graph(graph_input), program(eager_input))
    torch.testing.assert_close(graph_input, eager_input)
    print("\nThe graph's output, and its input afterwards, are eager's.")


if __name__ == "__main__":
    main()
