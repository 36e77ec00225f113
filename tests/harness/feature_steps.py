"""Statements for the features that meet views and mutations: see ALL_FEATURES."""

from __future__ import annotations

from .program_steps import PROPOSALS, Draw, Step, feature

ALIASING_FEATURES = frozenset(PROPOSALS)
CHANNELS_LAST = "memory_format=torch.channels_last"
FUNCTIONAL = "torch.nn.functional"


def _any_step(d: Draw, *features: str) -> Step:
    return d.rng.choice(PROPOSALS[d.one(*features)])(d)


def _index(d: Draw, dim: int) -> str:
    """Without repeats, for which eager promises no order."""
    size = d.size(dim)
    return f"torch.tensor({d.rng.sample(range(size), d.rng.randint(1, size))})"


def _like_x(d: Draw, name: str) -> str:
    return f"{name}.expand({d.x}.shape)"


@feature("no_grad")
def no_grad(d: Draw) -> Step:
    step = _any_step(d, *["mutations"] * 4, "views", "pure", "out", "inplace_views")
    return step._replace(source=f"with torch.no_grad(): {step.source}")


@feature("detached_writes", 3)
def detached_write(d: Draw) -> Step:
    other, alias = d.other(), d.one(".detach()", ".data")
    call = d.one("mul_(2)", "zero_()", f"add_({other})", f"copy_({other})")
    return d.write(f"{d.x}{alias}.{call}", *[other] * (other in call))


@feature("detached_writes")
def detach_(d: Draw) -> Step:
    return Step(f"{d.x}.detach_()")


@feature("integer_views")
def write_bits(d: Draw) -> Step:
    # The bits are never read: eager does not define the sign of a zero.
    call = d.one("bitwise_and_(2**31 - 1)", "bitwise_xor_(-(2**31))", "zero_()")
    if d.tensor.dtype.itemsize != 4 or d.chance(0.3):
        return d.define(f".view(torch.int32).view({d.tensor.dtype})")
    return d.write(f"{d.x}.view(torch.int32).{call}")


@feature("infinity")
def infinity(d: Draw) -> Step:
    if d.tensor.is_complex():  # its product with a real number depends on the kernel
        return d.define(".real")
    return d.write(f"{d.x}{d.one('', '[0]', '[..., -1]')}.add_(torch.inf)")


@feature("products", 2)
def product(d: Draw) -> Step:
    """What autograd saves, and what has a second derivative."""
    other = d.other()
    return d.define(d.one(f" * {other}", f" * {d.x}", ".square()", ".relu()"))


@feature("products")
def product_in_place(d: Draw) -> Step:
    a, b = d.other(), d.other()
    if d.chance(0.5):
        return d.write(f"{d.x}.addcmul_({a}, {b})", a, b)
    return d.write(f"{d.x}.{d.one('square_()', 'relu_()', 'clamp_(-4, 9)')}")


@feature("casts", 2)
def cast(d: Draw) -> Step:
    dtypes = ("complex128",) if d.tensor.is_complex() else ("float64", "complex64")
    return d.define(f".to({d.one(d.tensor.dtype, *(f'torch.{t}' for t in dtypes))})")


@feature("casts")
def update_from_wider(d: Draw) -> Step:
    other = d.other()
    wider = "cdouble" if d.variables[other].is_complex() else "double"
    return d.write(f"{d.x}.{d.one('add_', 'copy_')}({other}.{wider}())", other)


@feature("indexing", 2)
def write_by_index(d: Draw) -> Step:
    dim, other, value = d.dim(), d.other(), d.number()
    index = _index(d, dim)
    rows = f"{_like_x(d, other)}.index_select({dim}, {index})"
    spread = f"torch.zeros_like({d.x}, dtype=torch.long).narrow({dim}, 0, 1)"
    call = d.one(
        f".index_fill_({dim}, {index}, {value})",
        f".index_add_({dim}, {index}, {rows})",
        f".index_copy_({dim}, {index}, {rows})",
        f".scatter_({dim}, {spread}, {value})",
        f".scatter_add_({dim}, {spread}, {_like_x(d, other)} * 1)",
        f".masked_fill_({d.x}.real > {value + 4}, {value})",
        f"[{_index(d, 0)}] {d.one('=', '+=')} {value}",
        f"[{d.x}.real > {value + 4}] = {value}",
    )
    return d.write(f"{d.x}{call}")


@feature("indexing")
def write_a_part(d: Draw) -> Step:
    other = d.other()
    call = d.one(
        ".tril_()",
        ".triu_(1)",
        f".fill_diagonal_({d.number()})",
        f".fill_({other}.sum())",
        f"[{d.one('0', '-1:', '..., 0')}] = {other}.sum()",
        ".conj_physical_()",
    )
    return d.write(f"{d.x}{call}")


@feature("memory_formats", 2)
def change_format(d: Draw) -> Step:
    if len(d.shape) != 4:
        return d.define(
            f".reshape({d.one('1, 2, -1, 1', '1, 2, -1, 2', '2, 2, 1, -1')})"
        )
    return d.define(f".{d.one('contiguous', 'clone', 'to')}({CHANNELS_LAST})")


@feature("memory_formats", 3)
def follow_format(d: Draw) -> Step:
    """Operators whose result takes its strides from an argument's."""
    x = d.x
    calls = [f"torch.cat([{x}, {x}], {d.dim()})", f"torch.empty_like({x}).copy_({x})"]
    calls += [f"{x}.flip({d.dim()})", f"torch.where({x}.real > 4, {x}, 0)"]
    if len(d.shape) == 4:
        calls += 2 * [
            f"{FUNCTIONAL}.conv2d({x}, {x}.new_ones(2, {x}.shape[1], 1, 1))",
            f"{FUNCTIONAL}.max_pool2d({x}, 1)",
            f"{FUNCTIONAL}.interpolate({x}, scale_factor=2.0)",
            f"{FUNCTIONAL}.pad({x}, (1, 0))",
        ]
    return Step(f"{d.new} = {d.one(*calls)}")


@feature("memory_formats", 2)
def write_if_it_is_a_view(d: Draw) -> Step:
    maybe_view = d.one("flatten(1)", "flatten()", "contiguous()", "mT.flatten()")
    return d.write(f"{d.x}.{maybe_view}.add_({d.number()})")


@feature("strides")
def read_strides(d: Draw) -> Step:
    """Only those that address something."""
    dims = [dim for dim, size in enumerate(d.shape) if size > 1 and d.tensor.numel()]
    facts = [f"{d.x}.stride({dim})" for dim in dims] + [f"{d.x}.is_contiguous()"]
    return Step(f"{d.new} = torch.tensor([{', '.join(facts)}], dtype=torch.float32)")


@feature("out_forms", 3)
def out_of_the_same_shape(d: Draw) -> Step:
    other, dim = d.other(), d.dim()
    source = _like_x(d, other)
    call = d.one(
        f"conj_physical({source}",
        f"mul({source}, 2",
        f"clamp({source}, -4, 9",
        f"where({source}.real > 4, {source}, {source} * 2",
        f"cat([{source}], {dim}",
        f"sum(torch.stack([{source}, {source}]), 0",
        f"full({d.x}.shape, {d.number()}",
        f"arange({d.x}.numel()",
    )
    return d.write(f"torch.{call}, out={d.x})", other, how="general")


@feature("out_forms")
def out_that_is_new(d: Draw) -> Step:
    out, positions = f"{d.x}.new_empty(0)", f"{d.x}.new_empty(0, dtype=torch.long)"
    call = d.one(
        f"conj_physical({d.x}, out={out})",
        f"neg({d.x}, out={out})",
        f"stack([{d.x}, {d.x}], out={out})",
        f"sort({d.x}, dim={d.dim()}, stable=True, out=({out}, {positions}))[0]",
    )
    return Step(f"{d.new} = torch.{call}")


@feature("foreach_forms", 3)
def foreach_in_place(d: Draw) -> Step:
    targets, other = dict.fromkeys([d.x, d.one(d.x, *d.variables)]), d.other()
    listed = f"[{', '.join(targets)}]"
    if d.chance(0.4):
        call = d.one("copy_", "mul_", "sub_")
        return d.write(f"torch._foreach_{call}([{d.x}], [{other}])", other)
    call = d.one(f"mul_({listed}, 3)", f"neg_({listed})", f"zero_({listed})")
    return Step(f"torch._foreach_{call}", tuple((name, ()) for name in targets))


@feature("foreach_forms")
def foreach_out_of_place(d: Draw) -> Step:
    members = f"[{d.x}, {d.one(*d.variables)}]"
    return Step(f"{d.new}, {d.new}_last = torch._foreach_mul({members}, 2)")


@feature("inner_vmap")
def inner_vmap(d: Draw) -> Step:
    body = d.one("t.mul_(2)", "t[0].add_(1)", "t[None]", "t.clone().neg_()")
    dim = d.dim()
    return d.write(f"{d.new} = torch.vmap(lambda t: {body}, {dim}, {dim})({d.x})")


@feature("size_expressions")
def size_expression(d: Draw) -> Step:
    x, dim = d.x, d.dim()
    size = f"{x}.size({dim})"
    return d.define(
        d.one(
            f".narrow({dim}, 1, {size} - 1)",
            f".narrow({dim}, {size} // 2, 1)",
            f".select({dim}, {size} - 1)",
            f".split([1, {size} - 1], {dim})[{d.one(0, 1)}]",
            f".view({x}.shape[::-1])",
            ".view(-1)",
            f".unflatten({dim}, (-1, 2))",
            f".expand(1, *{x}.shape)",
            f".unfold({dim}, {size} - 1, {size})",
            f".as_strided(({size},), ({x}.stride({dim}),))",
            f".new_ones({x}.shape[::-1])",
        )
    )


@feature("data_sizes")
def size_from_data(d: Draw) -> Step:
    mask = f"{d.x}.real > {d.number() + 4}"
    return d.define(d.one(f"[{mask}]", f"[{mask}]", f"[: ({mask}).sum().item()]"))


def _order(d: Draw) -> str:
    return f"torch.tensor({d.rng.sample(range(d.size(0)), d.size(0))})"


def _rearranged(d: Draw) -> str:
    """A new tensor that has the elements of `x` at other positions."""
    x, dim = d.x, d.dim()
    return d.one(
        f"{x}.flip({dim})",
        f"{x}.roll({d.one(1, -1, 2)}, {dim})",
        f"{x}[{_order(d)}]",
        f"({x}.transpose(0, -1) * 2)",
        f"torch.cat([{x}[1:], {x}[:1]])",
        f"({x} - {x}[{d.one(0, -1)}])",
        f"({x} - {x}.sum({dim}, keepdim=True))",
    )


@feature("reading_the_target", 6)
def write_what_was_read(d: Draw) -> Step:
    """A compiler that fuses the value into the write reads what it has just written."""
    x, value = d.x, _rearranged(d)
    before = d.one("", f"{x}[{d.one('0', '-1', '[0]', '..., 0')}] = {d.number()}; ")
    write = d.one(
        f"{x}.{d.one('copy_', 'copy_', 'add_')}({value})",
        f"{x}[1:] = {d.one(f'{x}[:-1].clone()', f'{x}[:-1] * 2', f'{value}[1:]')}",
        f"{x}[{_order(d)}] = {d.one(f'{x}.clone()', f'{x} + 1', value)}",
        f"{x}.{d.one('index_copy_', 'index_add_')}(0, {_order(d)}, {x} * 2)",
    )
    return d.write(before + write)


@feature("reading_the_target", 2)
def scatter_what_was_read(d: Draw) -> Step:
    """Pure operators that a compiler may run in place."""
    x, value = d.x, d.one(d.x, d.x, _rearranged(d))
    step = d.define(
        d.one(
            f".index_put(({_order(d)},), {value})",
            f".index_copy(0, {_order(d)}, {value})",
            f".slice_scatter({value}[:-1], 0, 1)",
            f".select_scatter({x}[-1].flip(-1), 0, {d.one(0, -1)})",
        )
    )
    # A scatter writes into a copy that keeps the strides of `x`, overlap included.
    return d.write(step.source) if "_scatter(" in step.source else step
