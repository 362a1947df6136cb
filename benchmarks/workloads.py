"""Programs whose sizes depend on data, at realistic sizes.

`WORKLOADS[name].model()` builds one, and `.calls(scale, keep)` makes arguments of several sizes for it.
`scale` multiplies the sizes. `keep` sets the share of rows that pass the mask, where there is one.
A `rewritten` method is the same program as an expert would write it for Inductor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

Calls = list[tuple[Tensor, ...]]


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], Any]
    calls: Callable[..., Calls]
    has_mask: bool

    def model(self) -> Any:
        model = self.make_model()
        return model.eval() if isinstance(model, nn.Module) else model


WORKLOADS: dict[str, Workload] = {}


def workload(model: Callable[[], nn.Module], has_mask: bool = False) -> Callable[[Callable[..., Calls]], Any]:
    def register(calls: Callable[..., Calls]) -> Any:
        WORKLOADS[calls.__name__] = Workload(model, calls, has_mask)
        return calls

    return register


def scaled(scale: float, *sizes: int) -> list[int]:
    return [max(round(size * scale), 1) for size in sizes]


def jagged_batch(lengths: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return torch.randn(int(lengths.sum()), width), F.pad(lengths.cumsum(0), (1, 0))


class Postprocess(nn.Module):
    """Thresholds class scores, decodes the surviving boxes and suppresses overlaps."""

    def forward(self, logits: Tensor, deltas: Tensor, anchors: Tensor) -> tuple[Tensor, ...]:
        scores = logits.sigmoid()
        box, label = torch.nonzero(scores > 0.3, as_tuple=True)
        score, delta, anchor = scores[box, label], deltas[box], anchors[box]
        centre = anchor[:, :2] + delta[:, :2] * anchor[:, 2:]
        half = anchor[:, 2:] * delta[:, 2:].exp() / 2
        corners = torch.cat([centre - half, centre + half], dim=1).clamp(0, 640)
        keep = torchvision.ops.nms(corners + label[:, None] * 1024.0, score, 0.5)
        return corners[keep], score[keep], label[keep]

    def rewritten(self, logits: Tensor, deltas: Tensor, anchors: Tensor) -> tuple[Tensor, ...]:
        likely = torch.nonzero(logits.amax(1).sigmoid() > 0.3)[:, 0]
        return self(logits[likely], deltas[likely], anchors[likely])


@workload(Postprocess)
def detection_postprocess(scale: float = 1) -> Calls:
    def image(count: int, hits: int) -> tuple[Tensor, ...]:
        logits = torch.randn(count * 80).clamp(max=3) - 5
        logits[torch.randperm(count * 80)[:hits]] = torch.linspace(-0.5, 3, hits)
        anchors = torch.cat([torch.rand(count, 2) * 640, torch.rand(count, 2) * 200 + 40], dim=1)
        return logits.view(count, 80), torch.randn(count, 4) * 0.2, anchors

    return [image(*scaled(scale, *sizes)) for sizes in ((8400, 300), (6300, 40), (8400, 900))]


class Propagate(nn.Module):
    """Passes messages along the edges whose weight passes a threshold."""

    def forward(self, nodes: Tensor, edges: Tensor, weight: Tensor) -> Tensor:
        strong = weight > 0.6
        source, target = edges[:, strong]
        messages = (nodes[source] - nodes[target]) * weight[strong, None]
        return torch.zeros_like(nodes).index_add_(0, target, messages).relu()

    def rewritten(self, nodes: Tensor, edges: Tensor, weight: Tensor) -> Tensor:
        messages = (nodes[edges[0]] - nodes[edges[1]]) * torch.where(weight > 0.6, weight, 0)[:, None]
        return torch.zeros_like(nodes).index_add_(0, edges[1], messages).relu()


@workload(Propagate, has_mask=True)
def graph_edge_filter(scale: float = 1, keep: float = 0.4) -> Calls:
    sizes = (scaled(scale, *pair) for pair in ((10_000, 200_000), (4_000, 60_000), (7_000, 150_000)))
    return [(torch.randn(n, 32), torch.randint(n, (2, e)), torch.rand(e) + (keep - 0.4)) for n, e in sizes]


class MaskedLoss(nn.Module):
    """A masked language model's loss. Its head runs on every position, and most of them are ignored."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 4000))

    def forward(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())

    def rewritten(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(hidden[labels != -100]), labels[labels != -100])


@workload(MaskedLoss, has_mask=True)
def ignored_label_loss(scale: float = 1, keep: float = 0.15) -> Calls:
    def batch(*shape: int) -> tuple[Tensor, ...]:
        return torch.randn(*shape, 128), torch.randint(4000, shape).where(torch.rand(shape) < keep, -100)

    return [batch(count, *scaled(scale, 128)) for count in (12, 4, 8)]


class Merge(nn.Module):
    """Puts image features at the placeholder positions of a prompt. It is small, so overhead decides."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1026, 64)

    def forward(self, ids: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        rows, columns = torch.where((ids < 0) & (ids > -(10**9)))
        embedded = self.embedding(ids.clamp(0, 1025))
        embedded[rows, columns] = features[-ids[rows, columns] - 1]
        return embedded, rows, columns


@workload(Merge, has_mask=True)
def image_token_merge(scale: float = 1, keep: float | None = None) -> Calls:
    def prompt(*shape: int) -> Tensor:
        if keep is None:
            return torch.randint(-16, 100, shape)
        return torch.where(torch.rand(shape) < keep, torch.randint(-16, 0, shape), torch.randint(100, shape))

    sizes = zip((2, 3, 4), scaled(scale, 48, 20, 90), strict=True)
    return [(prompt(batch, length), torch.randn(16, 64)) for batch, length in sizes]


class HistoryPool(nn.Module):
    """Normalises each user's history and pools it with a softmax over its own length."""

    def forward(self, values: Tensor, offsets: Tensor) -> Tensor:
        history = F.layer_norm(torch.nested.nested_tensor_from_jagged(values, offsets), (64,))
        return (history.softmax(dim=1) * history).sum(dim=1)

    def rewritten(self, values: Tensor, offsets: Tensor) -> Tensor:
        owner = torch.repeat_interleave(offsets.diff(), output_size=values.shape[0])
        history = F.layer_norm(values, (64,))
        weights, zeros = history.exp(), values.new_zeros(offsets.shape[0] - 1, 64)
        return zeros.index_add(0, owner, weights * history) / zeros.index_add(0, owner, weights)


@workload(HistoryPool)
def jagged_attention_pool(scale: float = 1) -> Calls:
    lengths = (
        (torch.randn(users) + 2.5).exp().clamp(1, 200).long() for users in scaled(scale, 512, 300, 700)
    )
    return [jagged_batch(each, 64) for each in lengths]


class SelfAttention(nn.Module):
    """One self-attention layer over sentences of unequal length."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(128, 128) for _ in range(4))

    def forward(self, values: Tensor, offsets: Tensor) -> Tensor:
        tokens = torch.nested.nested_tensor_from_jagged(values, offsets)
        q, k, v = (
            p(tokens).unflatten(-1, (4, 32)).transpose(1, 2) for p in (self.query, self.key, self.value)
        )
        return self.output(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(-2)).values()

    def rewritten(self, values: Tensor, offsets: Tensor) -> Tensor:
        steps = torch.arange(int(offsets.diff().max()), device=values.device)
        real, rows = steps < offsets.diff()[:, None], (offsets[:-1, None] + steps).clamp(max=len(values) - 1)
        q, k, v = (
            p(values)[rows].unflatten(-1, (4, 32)).transpose(1, 2) for p in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, real[:, None, None])
        return self.output(mixed.transpose(1, 2).flatten(-2)[real])


@workload(SelfAttention)
def jagged_self_attention(scale: float = 1) -> Calls:
    lengths = (
        (torch.randn(count) * 0.7 + 3).exp().clamp(2, 128).long() for count in scaled(scale, 48, 20, 64)
    )
    return [jagged_batch(each, 128) for each in lengths]


class LengthRegulator(nn.Module):
    """Repeats each phoneme for its predicted duration and adds a position code."""

    def __init__(self) -> None:
        super().__init__()
        self.rates = nn.Buffer(1e-4 ** torch.linspace(0, 1, 256))

    def forward(self, phonemes: Tensor, log_duration: Tensor) -> Tensor:
        frames = phonemes.repeat_interleave(log_duration.exp().round().clamp(0, 30).long(), dim=0)
        position = torch.arange(frames.shape[0], device=frames.device)
        return F.layer_norm(frames + (position[:, None] * self.rates).sin(), (256,))


@workload(LengthRegulator)
def length_regulator(scale: float = 1) -> Calls:
    return [(torch.randn(n, 256), torch.randn(n) * 0.6 + 1.6) for n in scaled(scale, 180, 40, 110)]


class DepthLoss(nn.Module):
    """A scale-invariant loss over the pixels that have a valid measurement."""

    def forward(self, predicted: Tensor, measured: Tensor) -> Tensor:
        valid = (measured > 0.5) & (measured < 8.0)
        error = predicted[valid].log() - measured[valid].log()
        return (error.square().mean() - 0.85 * error.mean().square()).sqrt()

    def rewritten(self, predicted: Tensor, measured: Tensor) -> Tensor:
        valid = (measured > 0.5) & (measured < 8.0)
        error, count = torch.where(valid, predicted.log() - measured.log(), 0), valid.sum()
        return (error.square().sum() / count - 0.85 * (error.sum() / count).square()).sqrt()


@workload(DepthLoss, has_mask=True)
def masked_depth_loss(scale: float = 1, keep: float | None = None) -> Calls:
    def images(batch: int, farthest: float) -> tuple[Tensor, ...]:
        shape = batch, *scaled(scale, 240), 320
        predicted, depth = torch.rand(shape) * 9 + 0.1, torch.rand(shape)
        if keep is None:
            return predicted, depth * farthest
        return predicted, (depth * 7 + 0.6) * (torch.rand(shape) < keep)

    return [images(8, 10), images(6, 30), images(7, 8)]


class Mixture(nn.Module):
    """A top-2 mixture of gated experts, each run on the tokens routed to it."""

    def __init__(self, width: int = 256, hidden: int = 512, experts: int = 8) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.ModuleList(nn.Linear(width, 2 * hidden, bias=False) for _ in range(experts))
        self.down = nn.ModuleList(nn.Linear(hidden, width, bias=False) for _ in range(experts))

    def forward(self, tokens: Tensor) -> Tensor:
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        result = torch.zeros_like(tokens)
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            row, slot = torch.where(chosen == expert)
            gate, value = up(tokens[row]).chunk(2, dim=-1)
            result.index_add_(0, row, down(F.silu(gate) * value) * weights[row, slot, None])
        return result


@workload(Mixture)
def moe_experts(scale: float = 1) -> Calls:
    return [(torch.randn(count, 256),) for count in scaled(scale, 200, 16, 90)]


class Spectrum(nn.Module):
    """A convolution, a linear layer and a real FFT. Only its batch varies."""

    def __init__(self) -> None:
        super().__init__()
        self.conv, self.linear = nn.Conv1d(1, 3, 10), nn.Linear(645, 1000)

    def forward(self, x: Tensor) -> Tensor:
        batch = x.shape[0]
        hidden = self.conv(x.view(batch, 1, -1)).view(batch, -1).relu()
        return torch.fft.rfft(self.linear(hidden), n=1000).abs()


@workload(Spectrum)
def spectrum(scale: float = 1) -> Calls:
    return [(torch.randn(batch, 224),) for batch in scaled(scale, 2, 1, 10, 7)]


class PrunedBlock(nn.Module):
    """Runs a feed-forward block on the important tokens only, and writes them back."""

    def __init__(self) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 768), nn.GELU(), nn.Linear(768, 192))

    def forward(self, tokens: Tensor, importance: Tensor) -> Tensor:
        keep = importance > 0.7
        result = tokens.clone()
        result[keep] = tokens[keep] + self.block(tokens[keep])
        return result


@workload(PrunedBlock, has_mask=True)
def token_pruning(scale: float = 1, keep: float = 0.3) -> Calls:
    (tokens,) = scaled(scale, 197)
    return [
        (torch.randn(batch, tokens, 192), torch.rand(batch, tokens) + (keep - 0.3)) for batch in (8, 3, 5)
    ]


class Voxelise(nn.Module):
    """Crops a point cloud and averages the points of each occupied voxel."""

    def forward(self, points: Tensor) -> tuple[Tensor, ...]:
        points = points[(points[:, :3].abs() < 32).all(dim=1)]
        cell = (points[:, :3] * 2).floor().long() + 64
        key = (cell[:, 0] * 128 + cell[:, 1]) * 128 + cell[:, 2]
        voxels, owner, counts = torch.unique(key, return_inverse=True, return_counts=True)
        sums = points.new_zeros(voxels.shape[0], 4).index_add_(0, owner, points)
        return voxels, sums / counts[:, None]


@workload(Voxelise, has_mask=True)
def voxel_downsample(scale: float = 1, keep: float | None = None) -> Calls:
    def cloud(count: int) -> tuple[Tensor, ...]:
        points = torch.randn(count, 4) * torch.tensor([20, 20, 1.0, 1])
        if keep is not None:
            points = points.fmod(32)
            points[torch.rand(count) >= keep, 0] = 40
        return (points,)

    return [cloud(count) for count in scaled(scale, 120_000, 60_000, 90_000)]


class PositiveSum(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[x > 0].sum()


# So little work that it times the call itself. It counts in no mean.
SMALLEST = Workload(
    PositiveSum, lambda scale=1: [(torch.randn(scaled(scale, 16)),) for _ in range(32)], has_mask=False
)
