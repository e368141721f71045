from baregpu import autograd
from baregpu.tensor.gradients.mode import enable_grad, is_grad_enabled, no_grad

__all__ = ["autograd", "enable_grad", "is_grad_enabled", "no_grad"]
