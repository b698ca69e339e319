import pytest

from support.fleets import SmallFleet


@pytest.fixture
def site(tmp_path):
    return SmallFleet(tmp_path)
