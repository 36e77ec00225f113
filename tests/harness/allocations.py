"""What a call allocates, by PyTorch's profiler, which a pass does not notice."""

from torch.profiler import ProfilerActivity, profile


def allocated_bytes(function, *args):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function(*args)
    return sum(max(event.self_cpu_memory_usage, 0) for event in run.events())
