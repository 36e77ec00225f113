"""Three real models, each a function of tensors that it mutates.

`MODELS[name](size)` gives `(fn, inputs)` afresh, with the same values every time.
`size` is the batch size, for dynamic shapes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

Tensors = dict[str, torch.Tensor]


class Model(NamedTuple):
    fn: Callable[..., Any]
    inputs: tuple[Any, ...]


class AsModule(nn.Module):
    """For `torch.export`, which takes only modules."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
        self.fn = fn

    def forward(self, *inputs: Any) -> Any:
        return self.fn(*inputs)


class ConvNet(nn.Module):
    """A residual block with batch norm and in-place activations."""

    def __init__(self, norm: Callable[[int], nn.Module] = nn.BatchNorm2d) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), norm(8), nn.ReLU(True))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), norm(8))
        self.head = nn.Linear(8 * 2 * 2, 5)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stem(images)
        mixed = self.block(features)
        mixed += features
        pooled = F.avg_pool2d(F.max_pool2d(mixed.relu_(), 2), 2)
        return self.head(pooled.flatten(1))


class Decoder(nn.Module):
    """One token through two attention layers that append to a key-value cache."""

    LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY = 2, 4, 32, 12, 50

    def __init__(self) -> None:
        super().__init__()
        width = self.WIDTH
        self.embedding = nn.Embedding(self.VOCABULARY, width)
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {
                    "norm": nn.LayerNorm(width),
                    "qkv": nn.Linear(width, 3 * width),
                    "mix": nn.Linear(width, width),
                    "up": nn.Linear(width, 2 * width),
                    "down": nn.Linear(2 * width, width),
                }
            )
            for _ in range(self.LAYERS)
        )

    def forward(
        self, tokens: torch.Tensor, cache: torch.Tensor, position: int
    ) -> torch.Tensor:
        x = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            keys, values = cache[index, 0], cache[index, 1]
            qkv = layer["qkv"](layer["norm"](x)).unflatten(-1, (3, self.HEADS, -1))
            query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind(0)
            keys[:, :, position : position + 1] = key
            values.narrow(2, position, 1).copy_(value)
            seen = slice(position + 1)
            attended = F.scaled_dot_product_attention(
                query, keys[:, :, seen], values[:, :, seen]
            )
            x = x + layer["mix"](attended.transpose(1, 2).flatten(2))
            x += layer["down"](F.silu(layer["up"](x), inplace=True))
        return F.linear(x[:, -1], self.embedding.weight)


def _state_of(module: nn.Module) -> Tensors:
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def conv_net(size: int = 4) -> Model:
    """In training mode, so the running statistics in `state` are updated."""
    torch.manual_seed(0)
    module = ConvNet().train()

    def forward(state: Tensors, images: torch.Tensor) -> torch.Tensor:
        return torch.func.functional_call(module, state, (images,))

    return Model(forward, (_state_of(module), torch.randn(size, 3, 8, 8)))


def decode_step(size: int = 2) -> Model:
    torch.manual_seed(0)
    module = Decoder().eval()

    def step(state: Tensors, tokens: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        return torch.func.functional_call(module, state, (tokens, cache, 5))

    head = Decoder.WIDTH // Decoder.HEADS
    cache = torch.randn(Decoder.LAYERS, 2, size, Decoder.HEADS, Decoder.CONTEXT, head)
    tokens = torch.randint(Decoder.VOCABULARY, (size, 1))
    return Model(step, (_state_of(module), tokens, cache))


def _adam_step(
    parameters: list[torch.Tensor],
    means: list[torch.Tensor],
    squares: list[torch.Tensor],
    x: torch.Tensor,
    y: torch.Tensor,
) -> torch.Tensor:
    """The backward pass is spelt out, so that every stack can trace the whole step."""
    w1, b1, w2, b2 = parameters
    hidden = F.linear(x, w1, b1).tanh_()
    error = F.linear(hidden, w2, b2).sub_(y)
    d_output = error * (2 / error.numel())
    d_hidden = (d_output @ w2).mul_(1 - hidden.square())
    gradients = [d_hidden.t() @ x, d_hidden.sum(0), d_output.t() @ hidden]
    gradients.append(d_output.sum(0))

    step, rate, beta1, beta2 = 3, 1e-2, 0.9, 0.999
    torch._foreach_lerp_(means, gradients, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
    scales = torch._foreach_sqrt(squares)
    torch._foreach_div_(scales, (1 - beta2**step) ** 0.5)
    torch._foreach_add_(scales, 1e-8)
    torch._foreach_addcdiv_(parameters, means, scales, -rate / (1 - beta1**step))
    return error.square().mean()


def adam_step(size: int = 6) -> Model:
    torch.manual_seed(0)
    parameters = [torch.randn(shape) for shape in ((16, 8), (16,), (3, 16), (3,))]
    means = [torch.randn_like(p) / 10 for p in parameters]
    squares = [torch.rand_like(p) / 10 + 0.01 for p in parameters]
    batch = torch.randn(size, 8), torch.randn(size, 3)
    return Model(_adam_step, (parameters, means, squares, *batch))


MODELS: dict[str, Callable[..., Model]] = {
    "conv_net": conv_net,
    "decode_step": decode_step,
    "adam_step": adam_step,
}
