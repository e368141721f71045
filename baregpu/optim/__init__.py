"""Optimizers and learning-rate schedules, with PyTorch's names, arguments and update rules."""

from baregpu.optim import lr_scheduler
from baregpu.optim.adam import Adam, AdamW
from baregpu.optim.optimizer import Optimizer
from baregpu.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]
