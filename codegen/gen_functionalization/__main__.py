"""`python -m gen_functionalization` is the command, on a chosen interpreter."""

import sys

from .cli import main

sys.exit(main())
