"""Laya's head: a logit at each option's marker, and the probability that the answer should be acted on."""

import torch
from torch import Tensor, nn

from s1rt.export.tracing.ops import Traceable, floats, ints


class Head(Traceable):
    """Takes one question. Each row of its output has an option's logit, and then that one probability."""

    def __init__(self, width: int, actions: int) -> None:
        super().__init__(width, actions)
        self.scorer = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)
        )
        self.act_head = nn.Sequential(nn.Linear(width + 4, 256), nn.GELU(), nn.Linear(256, actions))
        rows = ints("first", "options"), ints("markers", "options")
        self.inputs = (floats("hidden", "reads", width), *rows, floats("valid", "options"))
        self.outputs = (floats("logits", "options", 2),)

    def forward(self, hidden: Tensor, first: Tensor, markers: Tensor, valid: Tensor) -> Tensor:
        # All have a first axis of 1, since TensorRT takes the softmax of no vector.
        logits, counted = self.scorer(hidden.index_select(0, markers)).reshape(1, -1), valid[None] > 0
        p = torch.where(counted, logits, -1e30).softmax(1)
        count = counted.float().sum(1, keepdim=True).clamp(min=2)
        best, second = torch.split(torch.cat([p, torch.zeros(1, 1)], 1).topk(2).values, 1, 1)
        entropy = -(p * p.clamp(min=1e-9).log()).sum(1, keepdim=True) / count.log()
        features = hidden.index_select(0, first[:1]), best, best - second, entropy, count / 255
        act = self.act_head(torch.cat(features, 1)).softmax(1)[:, :1]
        return torch.cat([logits, act.expand_as(logits)]).T
