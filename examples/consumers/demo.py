"""Export a decoder with a key-value cache, and decode in ONNX Runtime and in ExecuTorch.

`make consumers` installs both, and runs this with a generated module on the path.
"""

import onnxruntime
import RegisterFunctionalizationEverything as aten_pass
import torch
from decoder import Decoder, first_inputs
from executorch.exir import to_edge
from executorch.runtime import Runtime

WHOLE = [torch.ops.aten.linear, torch.ops.aten.scaled_dot_product_attention]


def in_onnx_runtime(model):
    # ONNX has no translation for the *_copy operators, so the views stay.
    program = aten_pass.export(
        model, first_inputs(), remove="mutations", preserve=WHOLE
    )
    translated = torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(translated.SerializeToString())
    names = [argument.name for argument in session.get_inputs()]

    def step(*inputs):
        arrays = dict(zip(names, (tensor.numpy() for tensor in inputs), strict=True))
        return map(torch.from_numpy, session.run(None, arrays))

    return step


def in_executorch(model):
    program = aten_pass.export(model, first_inputs(), remove="mutations_and_views")
    loaded = Runtime.get().load_program(to_edge(program).to_executorch().buffer)
    method = loaded.load_method("forward")

    def step(*inputs):
        # The new value of each written input comes first.
        return method.execute(inputs)[-2:]

    step.keeps_alive = loaded
    return step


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
    wanted = decode(model)
    print(f"{'eager':13}", wanted[0].argmax(-1).tolist())
    for name, prepare in [
        ("ONNX Runtime", in_onnx_runtime),
        ("ExecuTorch", in_executorch),
    ]:
        got = decode(prepare(model))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        print(f"{name:13}", got[0].argmax(-1).tolist())
