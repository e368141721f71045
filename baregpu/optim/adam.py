"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

from baregpu.core.dtypes import float64
from baregpu.optim.group import Group
from baregpu.optim.optimizer import Optimizer, Parameters, overwrite, times, widened
from baregpu.tensor.creation import astype
from baregpu.tensor.elementwise import maximum, sqrt
from baregpu.tensor.tensor import Tensor


class Adam(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, rates | flags)

    def _state_names(self, group: Group) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]

    def _updated(self, parameter: Tensor, gradient: Tensor, group: Group, rates: dict[str, Tensor]) -> Tensor:
        value, lr, beta1, beta2 = widened(parameter), rates["lr"], rates["beta1"], rates["beta2"]
        if not group.is_zero("weight_decay"):
            if group["decoupled_weight_decay"]:
                value = times(value, 1 - lr * rates["weight_decay"])
            else:
                gradient = gradient + times(value, rates["weight_decay"])

        step, mean, square = (self.state[parameter][name] for name in ("step", "exp_avg", "exp_avg_sq"))
        overwrite(step, step + 1)
        overwrite(mean, widened(mean) + times(gradient - widened(mean), 1 - beta1))
        overwrite(square, times(widened(square), beta2) + times(gradient, 1 - beta2) * gradient)
        if group["amsgrad"]:
            greatest = self.state[parameter]["max_exp_avg_sq"]
            overwrite(greatest, maximum(greatest, square))
            square = greatest

        count = astype(step, float64)
        spread = sqrt(widened(square)) / astype(sqrt(1 - beta2**count), value.dtype) + astype(rates["eps"], value.dtype)
        return value - times(widened(mean), lr / (1 - beta1**count)) / spread


class AdamW(Adam):
    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)
