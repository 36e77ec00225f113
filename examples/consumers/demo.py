"""Export a decoder with a key-value cache, and decode in ONNX Runtime and in ExecuTorch.

`make consumers` installs both, and runs this.
"""

import onnxruntime
import torch
from decoder import Decoder, first_inputs
from executorch.exir import to_edge
from executorch.runtime import Runtime

from gen_functionalization.aten import export, lift_state


def in_onnx_runtime(model):
    # ONNX has no translation for the *_copy operators, so the views stay.
    program = lift_state(export(model, first_inputs()))
    translated = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(translated.SerializeToString())
    names = [argument.name for argument in session.get_inputs()]

    def step(*inputs):
        arrays = dict(zip(names, (tensor.numpy() for tensor in inputs), strict=True))
        return map(torch.from_numpy, session.run(None, arrays))

    return step


def in_executorch(model):
    program = lift_state(export(model, first_inputs(), remove="mutations_and_views"))
    loaded = Runtime.get().load_program(to_edge(program).to_executorch().buffer)
    method = loaded.load_method("forward")

    def step(*inputs):
        return method.execute(inputs)

    step.keeps_alive = loaded
    return step


def in_eager(model):
    return lambda token, position, cache: (model(token, position, cache), cache)


def decode(step, count=8):
    token, position, cache = first_inputs()
    all_logits = []
    for _ in range(count):
        logits, cache = step(token, position, cache)
        all_logits.append(logits.clone())
        token, position = logits.argmax(-1, keepdim=True), position + 1
    return torch.cat(all_logits), cache


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = Decoder().eval()
    wanted = decode(in_eager(model))
    print(f"{'eager':13}", wanted[0].argmax(-1).tolist())
    for name, prepare in [
        ("ONNX Runtime", in_onnx_runtime),
        ("ExecuTorch", in_executorch),
    ]:
        got = decode(prepare(model))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        print(f"{name:13}", got[0].argmax(-1).tolist())
