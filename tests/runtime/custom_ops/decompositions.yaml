# What register() needs for the views of shapes.yaml.
version: 1
rules:
  - op: shapes::heads
    decomposition: x.unflatten(1, (count, -1)).transpose(0, 1)
  - op: shapes::column
    decomposition: x.select(1, index)
  - op: shapes::halves
    decomposition: "[x[: x.shape[0] // 2], x[x.shape[0] // 2 :]]"
  - op: shapes::even_odd
    decomposition: (x[:, ::2], x[:, 1::2])
  - op: shapes::windows
    decomposition: x.unfold(1, 2, 1)
  - op: shapes::swap_axes_
    decomposition: x.t_()
  - op: shapes::row
    decomposition: x[index]
