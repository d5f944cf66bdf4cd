import pytest


@pytest.fixture
def forked_engines():
    """Makes the core and worker processes of this test's engines start in a fraction of the time."""
    from support.forked_engines import forked_engines

    with forked_engines():
        yield
