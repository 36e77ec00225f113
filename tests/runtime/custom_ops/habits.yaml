# Kernels with habits that their schemas do not show. test_kernel_habits.py implements them.
- func: habits::reversed_(Tensor(a!) x) -> Tensor(a!)
- func: habits::scale_(Tensor(a!) x) -> Tensor(a!)
- func: habits::_private(Tensor(a!) x) -> Tensor(a!)
- func: habits::average(Tensor x, Tensor! mean) -> Tensor
- func: habits::train(Tensor x, Tensor state, bool training) -> Tensor
  functionalize: {mutates: [state], mutates_when: training}
- func: habits::append(Tensor(a!) cache, Tensor row) -> Tensor(a)
- func: habits::by_columns(Tensor! out, Tensor x) -> ()
- func: habits::square(Tensor! calls, Tensor x) -> Tensor
- func: habits::nested(Tensor! x, (Tensor, int) pair, Dict(str, Tensor) named) -> ()

- func: habits::frozen(Tensor(a) x) -> Tensor(a)
- func: habits::bits(Tensor(a) x) -> Tensor(a)
- func: habits::itself(Tensor(a) x) -> Tensor(a)
  functionalize: {decomposition: x.view_as(x)}
- func: habits::flat(Tensor(a) x) -> Tensor(a)
  functionalize: {decomposition: x.reshape(-1)}
- func: habits::corner(Tensor(a) x) -> Tensor(a)
  functionalize: {decomposition: "x.diagonal()[:2]"}
- func: habits::negated(Tensor(a) x) -> Tensor(a)
- func: habits::rows(Tensor(a) x) -> Tensor(a)[]
- func: habits::turn_(Tensor(a!) x) -> Tensor(a!)
  functionalize: {inplace_view: true, decomposition: x.t_()}
