"""All that is private to PyTorch, and all that differs between its releases.

Other rooms use `op._schema` and `tensor._version`, and nothing else that is private.
"""

from .autograd import *
from .bindings import *
from .compilers import *
from .dispatch import *
from .distributed import *
from .functorch import *
from .fx_graphs import *
from .higher_order import *
from .lazy_devices import *
from .operators import *
from .registrations import *
from .sizes import *
from .tensors import *
from .threads import *
from .tracing import *
from .whole_graphs import *
from .wrapper import *
