"""What a call allocates, by PyTorch's profiler, which a pass does not notice."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def allocated_bytes(function, *args):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function(*args)
    return sum(max(event.self_cpu_memory_usage, 0) for event in run.events())


def peak_bytes(function, *args):
    """The most that it holds at once, beyond what was there before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function(*args)
    events = run.profiler.kineto_results.events()
    changes = [(e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"]
    return max(accumulate((nbytes for _, nbytes in sorted(changes)), initial=0))


def saved_bytes(function, *args):
    """Of the storages that autograd keeps for the backward pass."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*args)
    return sum(storage.nbytes() for storage in storages.values())
