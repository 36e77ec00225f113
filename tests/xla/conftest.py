"""Checks on the real torch_xla, which needs PyTorch 2.9. Only `make xla` has it."""

import importlib.util
import os

collect_ignore_glob = [] if importlib.util.find_spec("torch_xla") else ["test_*.py"]
os.environ.setdefault("PJRT_DEVICE", "CPU")
