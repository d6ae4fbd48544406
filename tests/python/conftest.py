import pytest
from asgi_app import Engine, serving

import haltgate
from haltgate import asgi


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
async def client(engine, gate, caplog):
    async with serving(asgi.Middleware(engine.app, gate, admin_key="root")) as client:
        yield client
    failures = [record.exc_info[1] for record in caplog.get_records("call") if record.exc_info]
    assert [type(failure).__name__ for failure in failures] in ([], ["CutOff"])


@pytest.fixture
def grant(plane):
    return plane.grant()


@pytest.fixture
def agent(plane, grant):
    return haltgate.Client(plane.url, grant.key)


@pytest.fixture
def admin(plane):
    return haltgate.Client(plane.url, plane.admin_token)
