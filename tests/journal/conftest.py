import pytest

from tests.support.world import World


@pytest.fixture
def world():
    return World()


@pytest.fixture
async def engine(world):
    async with world.engine() as engine:
        yield engine
