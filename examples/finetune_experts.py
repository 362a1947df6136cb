"""Fine-tunes a small mixture of experts whose Python loop skips idle experts, compiled and in eager.

    python examples/finetune_experts.py

The loop and its `continue` become one graph, and so does their gradient. An expert that gets no token has
no gradient, so AdamW leaves it alone, as it does in eager.
"""

import copy
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, EXPERTS, TOKENS, STEPS = 64, 8, 24, 200


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(EXPERTS)
        )

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (tokens,) = torch.where(choice == number)
            if tokens.numel() == 0:
                continue
            result.index_add_(0, tokens, expert(x[tokens]) * gate[tokens, None])
        return result


def train(model, run, batches):
    """Returns the losses, the idle experts of each step, and the median time of forward and backward."""
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses, idle, seconds = [], [], []
    for x, target in batches:
        optimiser.zero_grad()
        start = time.perf_counter()
        loss = F.mse_loss(run(x), target)
        loss.backward()
        seconds.append(time.perf_counter() - start)
        optimiser.step()
        losses.append(loss.item())
        idle.append(sum(expert[0].weight.grad is None for expert in model.experts))
    return losses, idle, statistics.median(seconds)


def main():
    torch.manual_seed(0)
    model, rotation = Mixture(), torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    reference = copy.deepcopy(model)
    batches = [(x, (x @ rotation).tanh()) for x in torch.randn(STEPS, TOKENS, WIDTH)]
    counters = torch._dynamo.utils.counters["stats"]
    graphs_before = counters["unique_graphs"]

    runs = {
        "eager": train(reference, reference, batches),
        "latebind": train(model, torch.compile(model, backend="latebind", fullgraph=True), batches),
    }
    for name, (losses, idle, seconds) in runs.items():
        print(
            f"{name:8}  loss {losses[0]:.4f} to {losses[-1]:.4f}, {sum(idle)} idle experts skipped, "
            f"{seconds * 1e3:.2f} ms for forward and backward"
        )
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-3)
    compilations = counters["unique_graphs"] - graphs_before
    print(f"The weights agree with eager's. Compilations: {compilations}")


if __name__ == "__main__":
    main()
