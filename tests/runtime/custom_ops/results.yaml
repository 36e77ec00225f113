# Operators that return their arguments without saying so. test_returns_rule.py implements them.
- func: results::checked(Tensor x) -> Tensor
  functionalize: {returns: [x]}
- func: results::with_sum(Tensor y, Tensor x) -> (Tensor, Tensor)
  functionalize: {returns: [_, x]}
- func: results::double_out(Tensor out, Tensor x) -> Tensor
  functionalize: {mutates: [out], returns: [out]}
- func: results::lookup(Tensor x, Tensor(a!)? out=None) -> Tensor
  functionalize: {returns: [out]}
- func: results::count(Tensor! calls, Tensor x) -> Tensor
  functionalize: {returns: [x]}
- func: results::reduce_(Tensor[] tensors) -> Tensor[]
  functionalize: {mutates: [tensors], returns: [tensors]}
- func: results::previous_(Tensor(a!) x) -> Tensor(a!)
  functionalize: {returns: [_]}
- func: results::first_row(Tensor x) -> Tensor
  functionalize: {returns: [view of x], decomposition: "x[0]"}
- func: results::last_row(Tensor x) -> Tensor
  functionalize: {returns: [view of x]}
- func: results::halves(Tensor x) -> Tensor[]
  functionalize: {returns: [view of x]}
- func: results::flat(Tensor x) -> Tensor
  functionalize: {returns: [view of x]}
