"""Architectures of `transformers`, from small random configurations. Nothing is downloaded.

`build(name)` gives the same model and inputs every time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

BATCH, LENGTH, VOCABULARY, CONTEXT = 2, 6, 96, 16

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {**_TEXT, "num_key_value_heads": 2}
_IMAGE = {"image_size": 16, "patch_size": 4, "num_labels": 5}


class Architecture(NamedTuple):
    """`kind` says which head and inputs it gets."""

    kind: str
    settings: dict[str, Any]


ARCHITECTURES = {
    "llama": Architecture("decoder", _GROUPED),
    "qwen3": Architecture("decoder", {**_GROUPED, "head_dim": 8}),
    "gemma": Architecture("decoder", {**_GROUPED, "head_dim": 8}),
    "phi": Architecture("decoder", _TEXT),
    "phi3": Architecture("decoder", _GROUPED),
    "olmo2": Architecture("decoder", _GROUPED),
    "gpt2": Architecture("decoder", _TEXT),
    "gpt_neox": Architecture("decoder", _TEXT),
    "opt": Architecture("decoder", {**_TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    "starcoder2": Architecture("decoder", _GROUPED),
    "bert": Architecture("encoder", _TEXT),
    "t5": Architecture(
        "translator",
        {
            **_TEXT,
            "d_kv": 8,
            "d_ff": 48,
            "num_decoder_layers": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "vit": Architecture("image", {**_TEXT, **_IMAGE}),
    "resnet": Architecture(
        "image",
        {
            "embedding_size": 8,
            "hidden_sizes": [8, 16],
            "depths": [1, 1],
            "num_labels": 5,
        },
    ),
}

_HEADS = {
    "decoder": "AutoModelForCausalLM",
    "encoder": "AutoModelForMaskedLM",
    "translator": "AutoModelForSeq2SeqLM",
    "image": "AutoModelForImageClassification",
}


class Built(NamedTuple):
    """`model(**inputs)` has logits, and with `labels=` a loss."""

    model: nn.Module
    inputs: dict[str, Any]
    labels: torch.Tensor


def build(name: str) -> Built:
    kind, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    model = getattr(transformers, _HEADS[kind]).from_config(config).eval()
    if kind == "image":
        images = torch.randn(BATCH, 3, 16, 16)
        return Built(model, {"pixel_values": images}, torch.randint(5, (BATCH,)))
    tokens, labels = torch.randint(3, VOCABULARY, (2, BATCH, LENGTH))
    mask = torch.ones_like(tokens)
    mask[0, -2:] = 0
    inputs = {"input_ids": tokens.clone(), "attention_mask": mask}
    if kind == "translator":
        inputs["decoder_input_ids"] = labels.clone()
    if kind != "encoder":
        inputs["use_cache"] = False
    return Built(model, inputs, labels.clone())


class Decoding(nn.Module):
    """A decoder with a static cache, whose tensors are buffers, as export needs them."""

    def __init__(self, model: nn.Module, context: int = CONTEXT) -> None:
        super().__init__()
        config = model.config
        self.model = model
        self.cache = transformers.StaticCache(config, max_cache_len=context)
        with torch.no_grad():
            self(torch.ones(BATCH, 1, dtype=torch.long))
        self.cache.reset()
        for index, layer in enumerate(self.cache.layers):
            for name, value in vars(layer).items():
                if isinstance(value, torch.Tensor):
                    self.register_buffer(f"{name}_{index}", value, persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        inputs: dict[str, Any] = {"past_key_values": self.cache, "use_cache": True}
        if self.model.config.model_type == "opt":
            # It would size these by a number from the cache, which export refuses.
            positions = torch.arange(tokens.shape[1]) + self.cache.get_seq_length()
            inputs["position_ids"] = positions.expand_as(tokens)
            inputs["attention_mask"] = torch.ones(BATCH, CONTEXT, dtype=torch.long)
        return self.model(tokens, **inputs).logits
