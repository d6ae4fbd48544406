import pytest
from harness import Plane


@pytest.fixture
def plane(tmp_path):
    with Plane(tmp_path / "data") as plane:
        yield plane


@pytest.fixture
def gate(plane):
    import haltgate

    with haltgate.Gate.connect(plane.url, plane.gate_token, timeout=30) as gate:
        yield gate
