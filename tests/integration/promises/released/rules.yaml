version: 1
rules:
  - op: stored::count
    mutates: [calls]
  - op: stored::tail
    decomposition: x[1:]
