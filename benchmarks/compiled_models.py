"""Ordinary models under Inductor, through our backend and through plain torch.compile.

Each side compiles into an empty cache folder of its own, and then once more in a new
process that finds that cache warm. Compile times include those of the C++ compiler.
"""

from __future__ import annotations

import functools
import os
import re
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor.config
import transformers
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from harness.allocations import peak_bytes, saved_bytes
from harness.implementations import generated_module
from harness.transformers_models import Decoding

from .passes import Series, implementation, in_turns
from .processes import Settings, emptied
from .rows import Row

TURNS = 20  # of steps, for each repeat
TURN_SECONDS = 0.01


class Work(NamedTuple):
    """`forward` is the compiled call. If it gives a loss, the step goes on to backward."""

    forward: Callable[[], Any]
    parameters: tuple[torch.Tensor, ...] = ()

    def step(self) -> None:
        with torch.set_grad_enabled(bool(self.parameters)):
            loss = self.forward()
        if self.parameters:
            loss.backward()
            for parameter in self.parameters:
                parameter.grad = None


Compile = Callable[..., Any]


def _llama() -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **heads)
    return transformers.LlamaForCausalLM(config)


def _training(model: Any, compile: Compile, **inputs: Any) -> Work:
    run = compile(model.train(), fullgraph=True)
    return Work(lambda: run(**inputs).loss, tuple(model.parameters()))


def decoder(compile: Compile) -> Work:
    model, tokens = _llama(), torch.randint(256, (4, 64))
    return _training(model, compile, input_ids=tokens, labels=tokens, use_cache=False)


def checkpointed(compile: Compile) -> Work:
    """PyTorch's own layers: the checkpoints of `transformers` break the graph."""
    layer = functools.partial(
        torch.nn.TransformerEncoderLayer, 128, 4, 256, dropout=0.0
    )
    layers = torch.nn.ModuleList([layer(), layer()])

    def loss(x: torch.Tensor) -> torch.Tensor:
        for each in layers:
            x = checkpoint(each, x, use_reentrant=False)
        return x.square().mean()

    run = compile(loss, fullgraph=True)
    return Work(
        functools.partial(run, torch.randn(64, 4, 128)), tuple(layers.parameters())
    )


def resnet(compile: Compile) -> Work:
    sizes = {"embedding_size": 16, "hidden_sizes": [32], "depths": [1]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=10, **sizes)
    model = transformers.ResNetForImageClassification(config)
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
    return _training(model, compile, pixel_values=images, labels=labels)


def adamw(compile: Compile) -> Work:
    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
    for parameter in layers.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(layers.parameters())
    return Work(compile(lambda: optimizer.step()))


def decode_step(compile: Compile) -> Work:
    model = Decoding(_llama().eval(), context=1024)
    run, token = compile(model), torch.ones(2, 1, dtype=torch.long)
    lengths = [layer.cumulative_length for layer in model.cache.layers]

    def forward() -> Any:
        for length in lengths:  # the cache must not fill up
            length.fill_(512)
        return run(token)

    return Work(forward)


def tiny_function(compile: Compile) -> Work:
    return Work(functools.partial(compile(lambda x: (x * 2).sin()), torch.ones(4)))


def tiny_write(compile: Compile) -> Work:
    run = compile(lambda total, x: total.add_(x).sin())
    return Work(functools.partial(run, torch.zeros(4), torch.ones(4)))


MODELS: dict[str, Callable[[Compile], Work]] = {
    "Llama, training": decoder,
    "ResNet, training": resnet,
    "Transformer with checkpoints, training": checkpointed,
    "AdamW step": adamw,
    "Llama with `StaticCache`, decoding": decode_step,
}
TINY = {"A tiny function": tiny_function, "A tiny function that writes": tiny_write}
# The unit and the limit of each figure.
FIGURES = {
    "saved for backward": ("MB", 1),
    "peak memory": ("MB", 1),
    "step": ("µs", 1.05),
    "cold compile": ("s", 1.15),
    "warm compile": ("s", 1.15),
}


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _without_comments(code: str) -> str:
    """They name the cache folder, the graph's number and its nodes."""
    return re.sub(r"(?m)^ *# .*\n", "", code)


def _measure(
    build: Callable[[Compile], Work], backend: Any, cache: Path, turns: int
) -> Series:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    is_cold = not any(cache.iterdir())
    torch.manual_seed(0)
    work = build(functools.partial(torch.compile, backend=backend))
    start = _cpu_seconds()
    _, code = run_and_get_code(work.step)
    yield f"{'cold' if is_cold else 'warm'} compile", _cpu_seconds() - start
    if not is_cold:
        return
    yield "code", set(map(_without_comments, code))
    work.step()
    yield "peak memory", peak_bytes(work.step) / 1e6
    if work.parameters:
        yield "saved for backward", saved_bytes(work.forward) / 1e6
    for _ in range(turns):
        steps, start = 0, time.process_time()
        while time.process_time() < start + TURN_SECONDS:
            for _ in range(steps + 1):  # the clock costs as much as a tiny step
                work.step()
            steps += steps + 1
        yield "step", (time.process_time() - start) / steps * 1e6


@functools.cache
def _backends(name: str) -> tuple[Any, Any]:
    """With what a process pays only once, such as imports and a look at the processor."""
    torch._inductor.config.compile_threads = 1
    backends = generated_module(name).backend("inductor"), "inductor"
    for backend in backends:
        layer = torch.nn.Linear(4, 4)
        run = torch.compile(lambda x, f=layer: f(x).relu_().sum(), backend=backend)
        run(torch.ones(2, 4)).backward()
        torch._dynamo.reset()
    _llama()
    return backends


def _figures(build: Callable[[Compile], Work], settings: Settings, warm: int) -> Any:
    backends = _backends(implementation("python", settings))
    caches = emptied("cache-ours"), emptied("cache-stock")
    sides = [
        functools.partial(_measure, build, backend, cache, TURNS * settings.repeats)
        for backend, cache in zip(backends, caches, strict=True)
    ]
    runs = [in_turns(*sides) for _ in range(1 + warm)]
    return [
        {
            what: min(run[what] for run in side if what in run)
            for what in side[0] | side[-1]
        }
        for side in zip(*runs, strict=True)
    ]


def models(settings: Settings) -> Iterator[Row]:
    for name, build in MODELS.items():
        ours, stock = _figures(build, settings, warm=min(settings.repeats, 3))
        what = f"{name}: distinct generated code of both; stock's"
        both = ours["code"] | stock["code"]
        yield Row(what, "graphs", len(both), len(stock["code"]), 1)
        for what, (unit, limit) in FIGURES.items():
            if stock.get(what) or ours.get(what):
                yield Row(
                    f"{name}: {what}; stock", unit, ours[what], stock[what], limit
                )


def tiny(settings: Settings) -> Iterator[Row]:
    for name, build in TINY.items():
        ours, stock = _figures(build, settings, warm=0)
        yield Row(f"{name}: call; stock", "µs", ours["step"], stock["step"], 1.05)
