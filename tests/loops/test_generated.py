import pytest

from tests.loops.generated import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [*range(5), *range(6, 22)])
def test_a_random_program_gives_numpys_result_with_no_fallback(seed, tmp_path):
    assert check(seed, tmp_path) == "native"


@pytest.mark.parametrize("seed", [30, 31, 35])
def test_it_does_at_other_sizes_too(seed, tmp_path):
    assert check(seed, tmp_path, sizes=(5, 7, 6, 3)) == "native"
