"""From a seed to row-wise layers and attention, with an ending that needs only some of their rows."""

import random
from dataclasses import dataclass

import torch

from fuzz.random_programs import Program

WIDTH = 16
# `h` is [batch, length, WIDTH] and `y` is [batch, length], positive at real tokens. `w(n)` is a weight.
LAYERS = (
    "F.linear(h, w({n}), w({n})[0])",
    "h @ w({n})",
    "torch.einsum('bsd,dk->bsk', h, w({n}))",
    "h + F.gelu(F.linear(F.layer_norm(h, (WIDTH,)), w({n})))",
    "F.linear(h, w({n})).softmax(-1) * 4",
    "F.linear(h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1), w({n})).tanh()",
    "F.linear(h.transpose(0, 1), w({n})).transpose(0, 1)",
    "F.linear(h.flatten(0, 1), w({n})).view(h.shape)",
    "F.conv1d(h.mT, w({n})[..., None]).mT",
    "F.linear(torch.cat([-h[..., 8:], h[..., :8]], -1), w({n}))",
    "F.linear(h, w({n})) + w({n})[y.long().abs()]",
    "F.linear(h, w({n})) + torch.arange(h.shape[1])[:, None] / 8",
    # These mix rows, so what is before them must stay whole.
    "F.linear(h, w({n})).cumsum(1) / 4",
    "h - F.linear(h, w({n})).mean(1, keepdim=True)",
    "F.linear(h, w({n})).flip(1)",
    "F.linear(h, w({n})).roll(1, 1)",
)
ATTENTIONS = (
    "real[:, None, None]",
    "real[:, None, None]",
    "real[:, None, None] & real[:, None, :, None]",
    "real[:, None, None] & (steps[:, None] >= steps)",
    "real[:, None, None] & ((steps[:, None] - steps).abs() < 3)",
    "(~real)[:, None, None] * torch.finfo(h.dtype).min",
    "(~real)[:, None, None] * torch.finfo(h.dtype).min - (steps[:, None] - steps).abs() / 4",
    "torch.where(real[:, None, None], steps * torch.arange(2)[:, None, None] / 8, -torch.inf)",
    "None",
    "None, is_causal=True",
)
ENDINGS = (
    "h[real]",
    "h[y == 1]",
    "h[:, 0]",
    "h[:, -1, :]",
    "h[-1]",
    "h[:, ::3].sin()",
    "h[:, 1:][real[:, :-1]]",
    "h[real[:, 0]]",
    "h[torch.arange(h.shape[0]), real.sum(1) - 1]",
    "h.flatten(0, 1)[y.long().flatten().repeat(2)]",
    "h.flatten(0, 1)[y[:, 0].long()]",
    "h[real].sum(0), h[:, 0] + 1",
    "h[real], h[y < -1]",
    "h[real], h.sum(1)",
    "h[h[..., 0].round(decimals=1) > 9]",
    "torch.where(real[..., None], h, 1.0)",
    "h.masked_fill(real[..., None], 0).amax(1)",
    "(h * real[..., None]).sum(1)",
    "h * real[..., None].expand(h.shape).float()",
    "F.cross_entropy(h.flatten(0, 1), torch.where(real, y, -100).long().flatten())",
    "F.cross_entropy(h[:, :-1].reshape(-1, WIDTH), y[:, 1:].long().clamp(min=0).flatten(), ignore_index=0)",
    "F.cross_entropy(h.flatten(0, 1), y.long().abs().flatten(), w(0)[0].abs(), None, 2, None, 'none')",
    "F.cross_entropy(h.flatten(0, 1), y.long().abs().flatten() * 7, ignore_index=0, label_smoothing=0.25)",
    "F.cross_entropy(h.mT, y.long().clamp(min=0), ignore_index=0, reduction='sum')",
    "h.log_softmax(-1).gather(-1, y.long().abs()[..., None])[..., 0].where(real, 0)",
)
WEIGHTS = torch.randn(4, WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / 4


def w(number):
    return WEIGHTS[number % len(WEIGHTS)]


def attend(h, number, mask, is_causal=False):
    q, k, v = ((h @ w(number + n)).unflatten(-1, (2, -1)).transpose(1, 2) for n in range(3))
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
    return h + mixed.transpose(1, 2).flatten(2)


@dataclass(frozen=True)
class RowProgram(Program):
    edges = ("one row", "tiny", "all low", "all high", "padded", "padded on the left")
    widest_dtype = WEIGHTS.dtype

    @staticmethod
    def from_seed(seed, most_steps, kind="rows"):
        chance = random.Random(seed)
        lines = ["h, real, steps = x, y > 0, torch.arange(x.shape[1])"]
        for number in range(chance.randint(1, most_steps)):
            attention = f"attend(h, {{n}}, {chance.choice(ATTENTIONS)})"
            lines.append(
                "h = " + (attention if chance.random() < 0.4 else chance.choice(LAYERS)).format(n=number)
            )
        source = "\n    ".join(["def program(x, y):", *lines, f"return {chance.choice(ENDINGS)}"])
        imports = "from fuzz.row_programs import WIDTH, attend, w\n\n"
        return RowProgram(seed, imports + source, torch.float32, (WIDTH,), kind)

    def dynamic_shapes(self):
        """With odd seeds, export does not know that the mask has the sizes of the tokens."""
        names = "xy" if self.seed % 2 else "xx"
        dims = {name: {dim: torch.export.Dim(f"{name}{dim}") for dim in range(2)} for name in names}
        return tuple(dims[name] for name in names)

    def calls(self):
        generator = torch.Generator().manual_seed(self.seed)

        def batch(rows, length, low=-3, high=4):
            y = torch.randint(low, high, (rows, length), generator=generator).float()
            return torch.randn(rows, length, WIDTH, generator=generator), y

        def padded(rows, length):
            x, y = batch(rows, length, 1, 3)
            return x, y * (torch.arange(length) < torch.randint(length + 1, (rows, 1), generator=generator))

        return {
            "ordinary": batch(3, 7),
            "one row": batch(1, 1),
            "tiny": batch(1, 2),
            "all low": batch(2, 5, -2, 1),
            "all high": batch(2, 5, 1, 3),
            "padded": padded(5, 9),
            "padded on the left": tuple(each.flip(1) for each in padded(5, 9)),
            "several blocks": batch(4, 150, -2, 3),
            "large": padded(9, 200),
        }
