# One operator for each shape of mutation and view. support/custom_shapes.py implements them.
- func: shapes::norm(Tensor! out, Tensor x) -> ()
- func: shapes::shift(Tensor! x, int by=1) -> None
- func: shapes::scale_(Tensor(a!) x, float factor=2.0) -> Tensor(a!)
- func: shapes::accumulate(Tensor x, Tensor(a!) total) -> Tensor
- func: shapes::step_(Tensor(a!) x, Tensor y) -> (Tensor(a!), Tensor)
- func: shapes::mix(Tensor! first, int weight, Tensor! second) -> ()
- func: shapes::observe(Tensor x, Tensor!? seen=None, Tensor? bias=None) -> Tensor
- func: shapes::add_to_all(Tensor(a!)[] targets, Tensor x) -> ()
- func: shapes::drain(Tensor! x) -> Tensor[]
- func: shapes::square.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)
- func: shapes::negate_(Tensor(a!) x) -> Tensor(a!)
- func: shapes::negate(Tensor x) -> Tensor
- func: shapes::halve(Tensor! x) -> ()
  functionalize: {functional: shapes::halved}
- func: shapes::halved(Tensor x) -> Tensor
- func: shapes::record(Tensor state, Tensor x, bool training) -> Tensor
  functionalize: {mutates: [state], mutates_when: training}
- func: shapes::triple(Tensor! x) -> ()
  functionalize: {decomposition: "(x.mul_(3), None)[1]"}
- func: shapes::skipped(Tensor! x) -> ()
  functionalize: {skip: its author handles it}

- func: shapes::heads(Tensor(a) x, int count) -> Tensor(a)
- func: shapes::column(int index, Tensor(a) x) -> Tensor(a)
- func: shapes::halves(Tensor(a -> *) x) -> Tensor(a)[]
- func: shapes::even_odd(Tensor(a) x) -> (Tensor(a), Tensor(a))
- func: shapes::windows(Tensor(a) x) -> Tensor(a)
- func: shapes::swap_axes_(Tensor(a!) x) -> Tensor(a!)
  functionalize: {inplace_view: true}
- func: shapes::row(Tensor(a) x, int index) -> Tensor(a)
  functionalize: {inverse: shapes::put_row}
- func: shapes::put_row(Tensor x, Tensor row, int index) -> Tensor
