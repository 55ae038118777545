import pytest

import spconv_gs as sg


@pytest.fixture
def triton():
    """On a CPU, its interpreter runs all that a graph would hold."""
    with sg.use_backend("triton"):
        yield
