import numpy as np
import pytest

from benchmarks import steady


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory, worker_id):
    """Tests neither read the user's cache nor fill it. The workers of a run share one."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str((own if worker_id == "master" else own.parent) / "cache"))
        yield


@pytest.fixture(autouse=True)
def same_draws(request):
    """What a test draws from its module's generator does not depend on the tests that ran before it."""
    generators = [x.bit_generator for x in vars(request.module).values() if isinstance(x, np.random.Generator)]
    states = [generator.state for generator in generators]
    yield
    for generator, state in zip(generators, states, strict=True):
        generator.state = state


@pytest.fixture
def steady_times():
    with steady.steady_times():
        yield
