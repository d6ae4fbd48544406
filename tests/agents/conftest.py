import pytest
from scripted_model import ScriptedModel
from workplace import Workplace


@pytest.fixture
def place(plane, tmp_path):
    with ScriptedModel() as model:
        place = Workplace(plane, tmp_path, model)
        yield place
        place.close()
        model.shutdown()
