"""Real models, which are downloaded from Hugging Face. They run on demand."""

from helpers import on_demand


def pytest_generate_tests(metafunc):
    on_demand.parametrize_devices(metafunc, "cpu")
