import numpy as np
import pytest

import baregpu as bg


@pytest.fixture
def leaf():
    return lambda values, device="cpu": bg.asarray(np.float32(values), device=device).requires_grad_()
