"""Times Python loops on data under torch.compile, beside eager and beside Inductor with graph breaks.

python benchmarks/control_flow.py
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import Work, Worker, race
from torch import Tensor, nn

ROUNDS = 15
RIVALS: dict[str, Callable[[nn.Module], Any]] = {
    "latebind": functools.partial(torch.compile, backend="latebind", fullgraph=True),
    "eager": lambda model: model,
    "Inductor": torch.compile,
}


class Transducer(nn.Module):
    """Greedy decoding: each frame emits up to two labels, and only a label advances the predictor."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.predictor, self.joint = (
            nn.Embedding(64, 128),
            nn.LSTMCell(128, 128),
            nn.Linear(128, 64),
        )
        self.joint.bias.data[0] = 1.0  # of the blank

    def forward(self, frames: Tensor) -> Tensor:
        state, labels = self.predictor(self.embed.weight[0]), []
        for frame in frames:
            for _ in range(2):
                label = self.joint((frame + state[0]).tanh()).argmax()
                if label == 0:
                    break
                labels.append(label)
                state = self.predictor(self.embed(label), state)
        return torch.stack(labels)


class Experts(nn.Module):
    """A loop over the experts that were hit, whose weights are stacked."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(256, 32)
        self.up, self.down = (
            nn.Parameter(torch.randn(32, *shape) / 16) for shape in ((512, 256), (256, 512))
        )

    def forward(self, x: Tensor) -> Tensor:
        gate, choice = self.router(x).softmax(1).max(1)
        result = torch.zeros_like(x)
        for expert in choice.unique():
            (tokens,) = torch.where(choice == expert)
            hidden = F.silu(F.linear(x[tokens], self.up[expert]))
            result.index_add_(0, tokens, F.linear(hidden, self.down[expert]) * gate[tokens, None])
        return result


def decoding(rival: str) -> Work:
    model, calls = Transducer(), [(torch.randn(count, 128),) for count in (200, 60, 120)]
    return _checked(lambda run: torch.no_grad()(run), model, rival, calls)


def training(rival: str) -> Work:
    model, calls = Experts(), [(torch.randn(1024, 256),)]

    def step(run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
        return lambda x: torch.autograd.grad(run(x).square().mean(), [*model.parameters()])

    return _checked(step, model, rival, calls)


def _checked(use: Callable[[Any], Any], model: nn.Module, rival: str, calls: list[tuple[Tensor]]) -> Work:
    function = use(RIVALS[rival](model))
    for args in calls:
        torch.testing.assert_close(function(*args), use(model)(*args))
    return Work(function, calls)


def main() -> None:
    for prepare in (decoding, training):
        workers = {rival: Worker(functools.partial(prepare, rival)) for rival in RIVALS}
        seconds = race(workers, ROUNDS)
        times = ", ".join(f"{rival} {each * 1e3:.2f} ms" for rival, each in seconds.items())
        ours = seconds.pop("latebind")
        print(f"{prepare.__name__}: {times}; {min(seconds.values()) / ours:.1f}x the fastest peer")


if __name__ == "__main__":
    main()
