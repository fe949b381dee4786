"""The Muon optimiser, in FP32. That of torch 2.13 computes in BF16, which many CPUs only emulate."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Muon:
    """Moves each matrix along its orthogonalised momentum."""

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        self._momenta = [(matrix, torch.zeros_like(matrix)) for matrix in matrices]
        self._weight_decay = weight_decay

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in self._momenta:
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM))
            # With this scale, an update is as large as AdamW's at the same rate.
            scale = 0.2 * max(matrix.shape) ** 0.5
            matrix.mul_(1 - rate * self._weight_decay).sub_(update, alpha=rate * scale)


def _orthogonalised(x: Tensor) -> Tensor:
    if len(x) > x.shape[1]:
        return _orthogonalised(x.T).T
    a, b, c = _NEWTON_SCHULZ
    x = x / (x.square().sum().sqrt() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
