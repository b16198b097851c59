"""The Muon optimizer (Jordan et al., 2024) for convolution kernels."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.1
_UPDATE_RMS = 0.2  # About that of Adam, so that both optimizers take the same learning rate.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Orthogonalizes each kernel's Nesterov momentum. A CUDA graph can capture `step`."""

    def __init__(self, kernels: Iterable[Tensor], learning_rate: Tensor) -> None:
        # Kernels with the same number of rows are orthogonalized as one batch.
        groups = defaultdict(list)
        for kernel in kernels:
            groups[len(kernel)].append(kernel)
        super().__init__([{"params": group} for group in groups.values()], {"lr": learning_rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            kernels = group["params"]
            column_count = max(kernel[0].numel() for kernel in kernels)
            gradients = torch.stack([_pad_columns(each.grad, column_count) for each in kernels])
            state = self.state[kernels[0]]  # The first kernel holds the whole group's momentum.
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - _MOMENTUM)
            updates = _orthogonalize_matrices(gradients.lerp(momentum, _MOMENTUM)) * group["lr"]
            torch._foreach_mul_(kernels, 1 - _WEIGHT_DECAY * group["lr"])
            for kernel, update in zip(kernels, updates, strict=True):
                matrix = update[:, : kernel[0].numel()]
                kernel.sub_(matrix.view(kernel.shape), alpha=_UPDATE_RMS * max(matrix.shape) ** 0.5)


def _pad_columns(gradient: Tensor, column_count: int) -> Tensor:
    """Zero columns do not change the orthogonalization of the others."""
    return functional.pad(gradient.flatten(1), (0, column_count - gradient[0].numel()))


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of each of the B×rows×columns `matrices` to about 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = functional.normalize(matrices, dim=(1, 2))  # type: ignore[arg-type]
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
