"""A small decoder that takes one token, and appends to its key-value cache in place."""

import torch
import torch.nn.functional as F
from torch import nn

LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY = 2, 4, 32, 16, 64


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, position, keys, values):
        qkv = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        keys[:, :, position] = key
        values[:, :, position] = value
        seen = (torch.arange(CONTEXT) <= position).view(1, 1, 1, CONTEXT)
        attended = F.scaled_dot_product_attention(query, keys, values, seen)
        x += self.mix(attended.transpose(1, 2).flatten(2))
        x += self.down(F.silu(self.up(x), inplace=True))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, token, position, cache):
        x = self.embedding(token)
        for index, layer in enumerate(self.layers):
            layer(x, position, cache[index, 0], cache[index, 1])
        return self.head(x[:, -1])


def first_inputs():
    cache = torch.zeros(LAYERS, 2, 1, HEADS, CONTEXT, WIDTH // HEADS)
    return torch.tensor([[1]]), torch.tensor([0]), cache
