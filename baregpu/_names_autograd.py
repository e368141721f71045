from baregpu import autograd, optim
from baregpu.checkpoint import load, save
from baregpu.tensor.gradients.mode import enable_grad, is_grad_enabled, no_grad

__all__ = ["autograd", "enable_grad", "is_grad_enabled", "load", "no_grad", "optim", "save"]
