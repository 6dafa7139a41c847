import pytest
import threadpoolctl


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """A Gaussian process's matrices are tiny, and BLAS's threads spin while the CPU is shared."""
    with threadpoolctl.threadpool_limits(1):
        yield
