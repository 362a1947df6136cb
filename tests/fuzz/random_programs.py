"""A seeded generator of programs that mix data-dependent producers and consumers.

Every step maps matrices to a matrix, so any chain of steps is a valid program. Values are kept on a
grid of small numbers, where float arithmetic is exact: masks and sorts then cannot flip by rounding.
"""

import random

import torch
import torch.nn.functional as F

# `{a}` and `{b}` are earlier matrices, `{k}` is a small positive number and `{c}` a threshold.
STEPS = """
{a}[{a}.sum(1) > {c}]
{a}[:, {a}.sum(0) > {c}]
{a}[{a} > {c}][:, None]
{a}[({a} < {c}).any(1)]
{a}[torch.nonzero({a} > {c})[:20, 0]]
torch.nonzero({a} > {c}).float()
torch.masked_select({a}, ({a}.sum(1) > {c})[:, None])[None]
{a}.repeat_interleave(({a}.sum(1).abs() % 3).long(), dim=0)
torch.unique({a})[None]
torch.stack([part.float() for part in torch.unique({a}, return_counts=True)])
torch.unique({a}, return_inverse=True)[1].float()
torch.unique_consecutive({a}.flatten())[:, None]
torch.bincount({a}.flatten().abs().long() % 7, minlength={k})[None].float()
{a}[: (({b} > {c}).sum() % 5).item()]
{a}[:, (({b} > {c}).sum() % 3).item() :]
{a} + {a} * {k}
({a} - {c}).abs()
{a}.clamp(-{k}, {k})
torch.where({a} > {c}, {a}, -{a} - 1)
({a} * 2).floor() % {k}
{a}.long().div({k}, rounding_mode="floor").float()
{a}.to(torch.int8).mul(7).float() % 5
{a}.half().double().float() + 1
({a}.sigmoid() > 0.7).float() + {a}
{a} + {a}.sum(0) % 4
{a} - {a}.sum(1, keepdim=True) % 4
{a} + {b}.sum() % 4
{a} + {b}[{b} > {c}].sum() % 4
{a} * ({b} > {c}).any()
{a}.sum(0, keepdim=True)
{a}.sum(1, keepdim=True)
{a}[{a}.sum(1) > {c}].sum(0)[None]
F.pad({a}, (1, 0)).amax(1, keepdim=True) - {a}
F.pad({a}, (0, 0, 0, 1)).amin(0) + {a}
F.pad({a}, (0, 1)).argmax(1)[:, None].float()
{a}.cumsum(0) % 8
{a}.cumsum(1) % 8
{a}.T
{a}.flip(0)
{a}.flip(1)
{a}[1:]
{a}[:, ::2]
{a}[:{k}, :{k}]
{a}.reshape(1, {a}.numel())
{a}.T.reshape({a}.numel(), 1)
{a}.repeat(1, 2)
{a}.tril()
F.pad({a}, (1, {k}, {k}, 0), value=2.0)
torch.cat([{a}, {a} + 1], 0)
torch.cat([{a}, -{a}, {a}[:, :1]], 1)
torch.cat([{a}.flatten(), {b}.flatten(), {a}.flatten(), {b}.sum(0), {a}.sum(1)])[None]
{a}.sort(1).values
{a}.sort(dim=0, descending=True, stable=True).indices.float()
{a}[:, :9].clamp(-2, 2).T @ {a}.clamp(-2, 2) % 8
{a}.masked_fill({a} > {c}, {k})
assign({a}, {a} > {c}, lambda kept: kept * 2 - 1)
assign({a}, {a}.sum(1) > {c}, lambda kept: kept.cumsum(0) % 4)
assign({a}, {a}.sum(1) > {c}, lambda kept: kept - kept.sum(1, keepdim=True) % 2)
assign({a}, (slice(None), {a}.sum(0) > {c}), lambda kept: -kept)
assign({a}, (slice(1, None), slice(None, None, 2)), lambda kept: kept + {k})
{a}.masked_scatter({a} > {c}, {a}.flip(0))
{a}.new_zeros({k}, {a}.shape[1]).index_add(0, {a}.sum(1).abs().long() % {k}, {a}) % 8
{a}.new_zeros({a}.shape[0], {k}).scatter_reduce(1, {a}.abs().long() % {k}, {a}, "amax")
F.pad({b}.flatten(), (0, {k}))[{a}.abs().long() % {k}]
F.pad({a}, (0, {k})).gather(1, {a}.abs().long() % {k})
torch.searchsorted({b}.flatten().sort().values, {a}.contiguous()).float() % 8
pooled({a}, {k})
""".strip().splitlines()

# These round, so they may only end a program.
ENDINGS = """
{a}
{a}.T
({a} / 4).softmax(1)
({a} / 4).softmax(0)
({a} / 4).log_softmax(1) + {a}
{a}.mean(0)
{a}.mean()
{a}[{a} > {c}].mean()
{a}.var(1, correction=0)
({a} / 4).tanh().sum(0)
({a}.sin() - {a}.sin().mean(1, keepdim=True)).square().sum(1)
{a}[{a} > 0].log().sum()
{a} > {c}
""".strip().splitlines()


def assign(x, where, update):
    x = x.clone()
    x[where] = update(x[where])
    return x


def pooled(x, segments):
    offsets = torch.arange(segments + 1) ** 2 * x.shape[0] // segments**2
    sums = torch.ops.latebind.segment_reduce(x, offsets, "sum") % 4
    spread = torch.ops.latebind.segment_expand(sums, offsets, x.shape[0])
    return torch.ops.latebind.segment_reduce(x - spread, offsets, "sum") % 8


def random_source(seed, steps=6):
    chance, names = random.Random(seed), ["x", "y"]

    def filled(template):
        recent = chance.choice(names[-2:])
        return template.format(
            a=recent, b=chance.choice(names), k=chance.randint(1, 5), c=chance.randint(-2, 2)
        )

    lines = ["def program(x, y):"]
    for number in range(steps):
        lines.append(f"    t{number} = {filled(chance.choice(STEPS))}")
        names.append(f"t{number}")
    results = [filled(chance.choice(ENDINGS)) for _ in range(2)]
    if chance.random() < 0.25:
        lines.append(f"    y[y > 0] += {names[-1]}.sum() % 4")
    return "\n".join([*lines, f"    return {', '.join(results)}, {chance.choice(names[2:])}"])


def program_from(source):
    scope = {"torch": torch, "F": F, "assign": assign, "pooled": pooled}
    exec(source, scope)
    return scope["program"]


def random_calls(seed, large=False):
    """Arguments whose masks keep many rows, none and all. `large` ones are enough for several threads."""
    generator = torch.Generator().manual_seed(seed)

    def matrix(rows, columns, low=-3, high=4):
        values = torch.randint(low, high, (rows, columns), generator=generator).float()
        return values.T.contiguous().T if seed % 5 == 0 else values

    calls = [
        (matrix(13, 9), matrix(5, 19)),
        (matrix(2, 3), matrix(4, 2, -4, -2)),
        (matrix(7, 8, 3, 5), matrix(3, 4)),
    ]
    return calls + [(matrix(900, 21), matrix(37, 530))] * large
