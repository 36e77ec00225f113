"""Generate tokens in ONNX Runtime with a `transformers` decoder and its StaticCache.

The cache is written in place, which ONNX cannot say. `lift_state` makes it an argument and a
result of each step. `make consumers` installs what this needs, and runs it.
"""

import onnxruntime
import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from gen_functionalization.aten import export, lift_state

PROMPT, COUNT = [5, 17, 42], 12
CONFIG = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.2,
)


class Step(torch.nn.Module):
    """Takes one token, and returns the logits of the next."""

    def __init__(self, model):
        super().__init__()
        self.model, self.cache = model, StaticCache(CONFIG, max_cache_len=16)
        heads, width = CONFIG.num_key_value_heads, CONFIG.head_dim
        self.cache.early_initialization(1, heads, width, torch.float32, "cpu")

    def forward(self, token):
        return self.model(token, cache=self.cache).logits[:, -1]


def in_onnx_runtime(model):
    program = lift_state(export(Step(model), (torch.tensor([[0]]),)))
    translated = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(translated.SerializeToString())
    names = [argument.name for argument in session.get_inputs()]
    state = [tensor.numpy() for tensor in program.example_inputs[0][1:]]

    def step(token):
        arrays = dict(zip(names, [token.numpy(), *state], strict=True))
        logits, *state[:] = session.run(None, arrays)
        return torch.from_numpy(logits)

    return step


def generate(step):
    tokens = list(PROMPT)
    for position in range(len(PROMPT) + COUNT - 1):
        logits = step(torch.tensor([[tokens[position]]]))
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return tokens


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = LlamaForCausalLM(CONFIG).eval()
    wanted, got = generate(Step(model)), generate(in_onnx_runtime(model))
    print(f"{'eager':13}", wanted)
    print(f"{'ONNX Runtime':13}", got)
    assert got == wanted
