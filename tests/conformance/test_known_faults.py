"""The programs that PyTorch's own pass gets wrong, and their neighbours."""

from harness import faults

LEAST_RUNS = {"python": len(faults.RUNS), "register": 30, "cpp": 60}


def test_known_faults(way_in, under):
    runs = faults.runs_for(way_in)
    assert len(runs) >= LEAST_RUNS[way_in]
    assert under(lambda functionalize: faults.faults(functionalize, runs)) == {}
