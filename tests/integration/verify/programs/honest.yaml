# honest.py implements them.
- func: honest::pure(Tensor x) -> Tensor
- func: honest::axpy_(Tensor(a!) y, Tensor x) -> Tensor(a!)
- func: honest::noise_(Tensor(a!) x) -> Tensor(a!)
- func: honest::noise(Tensor x) -> Tensor
- func: honest::drawn_(Tensor(a!) x, Generator? generator) -> Tensor(a!)
- func: honest::dice_(Tensor(a!) x) -> Tensor(a!)
- func: honest::dice(Tensor x) -> Tensor
- func: honest::counted_(Tensor(a!) x) -> Tensor(a!)
- func: honest::logged_(Tensor(a!) x) -> Tensor(a!)
- func: honest::tallied_(Tensor(a!) x) -> Tensor(a!)
- func: honest::summed_(Tensor(a!) x) -> Tensor(a!)
- func: honest::half_filled(Tensor(a!) out, Tensor x) -> ()
- func: honest::third_(Tensor(a!) x) -> Tensor(a!)
- func: honest::third(Tensor x) -> Tensor
- func: honest::row(Tensor(a) x, int index) -> Tensor(a)
- func: honest::windows(Tensor(a) x) -> Tensor(a)
- func: honest::flat(Tensor(a) x) -> Tensor(a)
- func: honest::flagged(Tensor state, bool training) -> Tensor
  functionalize: {mutates: [state], mutates_when: training}
- func: honest::lookup(Tensor x, Tensor(a!)? out=None) -> Tensor(a!)
- func: honest::make(int n) -> Tensor
- func: honest::if_empty(Tensor x) -> Tensor
- func: honest::doubled(Tensor x) -> Tensor
- func: honest::composed(Tensor x) -> Tensor
  dispatch: {CompositeImplicitAutograd: composed}
