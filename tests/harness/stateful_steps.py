"""Steps that change a little of a large state, and the roads on which none may copy it.

The state is the first argument of each step. As in a model, a step also reads a good part
of it, so that its time is not that of the call alone.
"""

import atexit
import importlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.scan import scan

from gen_functionalization import Config, generate

from .models import AsModule

LAYERS, WIDTH, TOKENS = 4, 256, 4
# Rows of one layer, for a state of 32 MB.
LENGTH = 8192


@torch.library.custom_op("stateful::store", mutates_args=["layer"])
def store(layer: Tensor, rows: Tensor, slots: Tensor) -> None:
    layer.index_copy_(0, slots, rows)


@torch.library.custom_op("stateful::store_pages", mutates_args=["keys", "values"])
def store_pages(keys: Tensor, values: Tensor, rows: Tensor, slots: Tensor) -> None:
    keys.view(-1, WIDTH).index_copy_(0, slots, rows)
    values.view(-1, WIDTH).index_copy_(0, slots, -rows)


@torch.library.custom_op("stateful::add_norm", mutates_args=["x", "residual"])
def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> None:
    residual.add_(x).mul_(0.5)
    x.copy_(torch.rms_norm(residual, [WIDTH], weight))


@torch.library.custom_op("stateful::rotate", mutates_args=["query", "key"])
def rotate(query: Tensor, key: Tensor, angles: Tensor) -> None:
    for each in query, key:
        turned = torch.cat([-each[:, WIDTH // 2 :], each[:, : WIDTH // 2]], 1)
        each.mul_(angles.cos()).addcmul_(turned, angles.sin())


@cache
def library():
    """The generated module of these operators."""
    operators = store, store_pages, add_norm, rotate
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    schemas = folder / "ops.yaml"
    schemas.write_text("".join(f"- func: {o._opoverload._schema}\n" for o in operators))
    generate(Config(yaml=[schemas], output=folder, name="Stateful", lang=["python"]))
    sys.path.append(str(folder))
    return importlib.import_module("Stateful")


def attend(rows, x):
    return (x @ rows.t() / WIDTH).softmax(-1) @ rows


def store_in_one_layer(cache, x, slots):
    store(cache[1], x, slots)
    return attend(cache[1], x)


def store_in_each_layer(cache, x, slots):
    for layer in cache.unbind():
        store(layer, x, slots)
        x = x + attend(layer[:4096], x)
    return x


def assign_in_each_layer(cache, x, slots):
    for layer in range(LAYERS):
        cache[layer, 7 : 7 + TOKENS] = x
        x = x + attend(cache[layer, :4096], x)
    return x


def paged_cache(pool, x, slots):
    keys, values = pool.view(2, -1, 16, WIDTH)
    store_pages(keys, values, x, slots)
    return attend(keys[:512].flatten(0, 1), x) + values[slots // 16, slots % 16]


def paged_cache_by_index(pool, x, slots):
    pages = pool.view(2, -1, 16, WIDTH)
    pages[0, slots // 16, slots % 16] = x
    pages[1, slots // 16, slots % 16] = -x
    return attend(pages[0, :512].flatten(0, 1), x)


def fused_add_and_norm(buffers, x, slots):
    hidden, residual = buffers[0, :256], buffers[1, :256]
    add_norm(hidden, residual, x[0])
    return attend(buffers[0], x)


def rotary_embedding(buffers, x, slots):
    qkv = buffers.view(-1, 4 * WIDTH)
    query, key, value, _ = qkv[:128].split(WIDTH, 1)
    rotate(query, key, x[0])
    return attend(qkv[:, WIDTH : 2 * WIDTH], query[:TOKENS]) + value[:TOKENS]


def ring_buffer(rings, x, slots):
    ring = rings[0]
    ring.index_copy_(0, slots, x)
    slots.add_(TOKENS).remainder_(ring.shape[0])
    return attend(ring, x)


def two_halves(table, x, slots):
    first, second = table.flatten(0, 1).chunk(2)
    first.index_add_(0, slots, x, alpha=0.01)
    second.index_add_(0, slots, x, alpha=-0.01)
    return attend(first[:4096], x) + attend(second[:4096], x)


def writes_in_while_loop(cache, x, slots):
    def body(count, x):
        cache[1].index_copy_(0, slots + count, x)
        return count + 1, attend(cache[1], x)

    return torch.while_loop(lambda count, _: count < 3, body, (slots[0] * 0, x))[1]


def carried_by_while_loop(cache, x, slots):
    def body(count, cache, x):
        cache = cache.clone()
        cache[1].index_copy_(0, slots + count, x)
        return count + 1, cache, attend(cache[1], x)

    start = slots[0] * 0, cache, x
    _, final, x = torch.while_loop(lambda count, *_: count < 3, body, start)
    cache.copy_(final)
    return x


def carried_by_scan(cache, x, slots):
    def body(cache, token):
        row, slot = token
        cache = cache.clone()
        cache[1].index_copy_(0, slot, row)
        return cache, attend(cache[1], row)

    final, attended = scan(body, cache, (x[:, None], slots[:, None]))
    cache.copy_(final)
    return attended


def writes_in_cond(cache, x, slots):
    def stores(layer):
        def branch(cache, x):
            cache[layer].index_copy_(0, slots, x)
            return attend(cache[layer], x)

        return branch

    return torch.cond(slots[0] > 0, stores(0), stores(1), (cache, x))


def inputs(length=LENGTH):
    generator = torch.Generator().manual_seed(0)
    state = torch.rand(LAYERS, length, WIDTH, generator=generator)
    x = torch.rand(TOKENS, WIDTH, generator=generator)
    return state, x, torch.arange(TOKENS) * 5 + 3


class Step(NamedTuple):
    """Called on `inputs()` under `no_grad`."""

    function: Callable[..., Tensor]
    with_library: bool = False

    @property
    def libraries(self):
        return [library()] if self.with_library else []


STEPS = {
    "store into one layer": Step(store_in_one_layer),
    "store into one layer, with libraries": Step(store_in_one_layer, True),
    "store into each layer": Step(store_in_each_layer),
    "store into each layer, with libraries": Step(store_in_each_layer, True),
    "assignment in each layer": Step(assign_in_each_layer),
    "paged cache": Step(paged_cache),
    "paged cache, by index": Step(paged_cache_by_index),
    "fused add and norm": Step(fused_add_and_norm),
    "rotary embedding": Step(rotary_embedding),
    "ring buffer": Step(ring_buffer),
    "index_add_ into two halves": Step(two_halves),
    "writes in while_loop": Step(writes_in_while_loop),
    "carried by while_loop": Step(carried_by_while_loop),
    "carried by scan": Step(carried_by_scan),
    "writes in cond": Step(writes_in_cond),
}


def by_backend(module, step, examples):
    backend = module.backend("inductor", libraries=step.libraries)
    return torch.compile(step.function, backend=backend, fullgraph=True)


def by_export(module, step, examples):
    libraries = step.libraries
    program = module.export(AsModule(step.function), examples, libraries=libraries)
    return module.reinplace(program, libraries=libraries).module()


def over_aot_autograd(function, compiler, dynamic=False):
    backend = aot_autograd(
        fw_compiler=lambda graph, _: compiler(graph),
        keep_inference_input_mutations=True,
    )
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)


def by_own_compiler(module, step, examples, dynamic=False):
    def compiler(graph):
        return module.reinplace(graph, libraries=step.libraries)

    return over_aot_autograd(step.function, compiler, dynamic)


def by_own_dynamic_compiler(module, step, examples):
    return by_own_compiler(module, step, examples, dynamic=True)
