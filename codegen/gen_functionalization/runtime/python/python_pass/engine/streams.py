"""Keep the pass's own work in order, where a program uses several streams.

A write replaces a whole value, frees the old one, and reaches its base later, on whatever
stream is current then. The program's own waits cannot cover that. So once it has written on
a device, each change of stream there makes the new stream wait for the old one.
"""

from __future__ import annotations

from typing import Any

import torch


class Streams(dict[torch.device, list[Any]]):
    """For each device that was written on, the streams used since. The latest is last."""

    def watch(self, device: torch.device) -> None:
        """Before a write."""
        module = getattr(torch, device.type, None)
        # Fake tensors name devices that are not there.
        is_there = getattr(module, "is_initialized", lambda: True)()
        if is_there and hasattr(module, "current_stream"):
            first = getattr(module, "default_stream", _current_stream)
            self[device] = [first(device)]
            self.follow()

    def follow(self) -> None:
        """Before any operator."""
        for device, used in self.items():
            current = _current_stream(device)
            if current != used[-1]:
                current.wait_stream(used[-1])
                used[:] = [*(stream for stream in used if stream != current), current]

    def finish(self) -> None:
        """After the write-back. The caller may go on with any stream that the program used."""
        for *others, last in self.values():
            for stream in others:
                stream.wait_stream(last)


def _current_stream(device: torch.device) -> Any:
    return getattr(torch, device.type).current_stream(device)
