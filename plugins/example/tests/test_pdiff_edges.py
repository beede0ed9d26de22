from pdiff.testing import check
from pdiff_edges import Edges


def test_contract():
    check(Edges)
