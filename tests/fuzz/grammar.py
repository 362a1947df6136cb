"""The pieces that random programs are made of.

Every step maps matrices to a matrix, so any chain of steps is a valid program. Values stay small
integers, where float arithmetic is exact: masks and sorts then cannot flip by rounding.

`$a` is the latest matrix and `$b` any earlier one, `$k` a small positive number and `$c` a threshold.
Any other name is a line of the table of that name, and stands for the same line throughout a step.
"""

import torch
import torch.nn.functional as F


def _lines(text):
    return text.strip().splitlines()


PARTS = {
    # A mask of elements, of rows and of columns.
    "mask": _lines("""
($a > $c)
($a < $c)
($a == $c)
($a % 2 == 0)
(($a > $c) & ($a != $k))
($a.sigmoid() > 0.7)
"""),
    "rows": _lines("""
($a.sum(1) > $c)
($a.sum(1) % 2 == 0)
($a == $c).any(1)
($a[:, :1].sum(1) > $c)
($a[:, :1] < $c).all(1)
"""),
    "columns": _lines("""
($a.sum(0) > $c)
($a[:1] > $c).any(0)
"""),
    "count": _lines("""
($b > $c).sum().item() % 5
$b[$b > $c].shape[0]
($b.sum() % 4).long().item()
"""),
    "test": _lines("""
($b > $k).any()
($b.sum() > $c)
($b.sum() % 2 == 0)
"""),
    # For each row: one of `$k` bins.
    "bins": _lines("""
($a.sum(1).long() % $k)
($a[:, :1].sum(1).long() % $k)
"""),
    # A function of `v` that keeps its shape.
    "same": _lines("""
v * 2 - 1
-v
v.abs()
v.clamp(-$k, $k)
v.flip(0)
v.cumsum(0, dtype=v.dtype) % 4
v - v.sum(0, dtype=v.dtype) % 3
v - v.sum(-1, keepdim=True, dtype=v.dtype) % 3
v.sort(dim=0, stable=True).values
v + v.shape[0] % 3
"""),
    "combine": ['"sum"', '"amax"', '"amin"'],
    "dim": ["0", "1"],
    "dtype": [
        f"torch.{name}"
        for name in ["int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    ],
}

# Their results have a size that depends on data.
PRODUCERS = _lines("""
$a[$rows]
$a[$rows]
$a[$rows] * $a.flip(1)[$rows] % 5
$a[:, $columns]
$a[$rows][:, $columns]
$a[$mask][:, None]
$a[$mask][None]
$a[torch.nonzero($mask)[:20, 0]]
$a[torch.where($mask)][:, None]
$a.index_select(0, $rows.nonzero()[:, 0])
torch.nonzero($mask).to($a.dtype) % 7
torch.masked_select($a, $rows[:, None])[None]
torch.cat([$a[$rows], $a[~$rows]])
$a.repeat_interleave($a.sum(1).long() % 3, dim=0)
$a.repeat_interleave($a.sum(0).long() % 3, dim=1)
torch.repeat_interleave($bins)[:, None].to($a.dtype) % 7
torch.unique($a)[None]
torch.unique($a.long())[:, None].to($a.dtype)
torch.stack([part.to($a.dtype) % 9 for part in torch.unique($a, return_counts=True)])
torch.unique(F.pad($a[:, :2], (0, 1, 0, 1)), dim=0)
torch.unique_consecutive($a.flatten())[:, None]
torch.unique_consecutive($bins, return_counts=True)[1][None].to($a.dtype) % 9
torch.bincount($a.flatten().long() % 7, minlength=$k)[None].to($a.dtype) % 9
$a[: $count]
$a[:, $count :]
$a.new_ones($count, $k)
torch.arange($count, dtype=$a.dtype)[:, None] % 3 + $a[:1, :9].sum(0, dtype=$a.dtype)
F.pad($a, (0, 0, $count % 3, 1))
$a.topk(torch.sym_min($count, $a.shape[0]), dim=0).values
segment_reduce($a, offsets_at($rows), "sum") % 8
jagged($a, offsets_at($rows)).sum(1).to($a.dtype) % 8
$a[$rows] if $test else $a[1:]
torch.cond($test, lambda v: v[v.sum(1) > $c], lambda v: v + 1, ($a.contiguous(),))
thinned($a, $c)
""")

CONSUMERS = _lines("""
(lambda v: $same)($a)
(lambda v: $same)($a)
($a - $c).abs()
torch.where($mask, $a, -$a - 1)
$a.div($k, rounding_mode="floor")
$a.clamp(-9, 9).to($dtype).mul(7).to($a.dtype) % 5
$a + $mask
$a * $rows[:, None]
$a + $b.sum() % 4
$a + $b[$b > $c].sum() % 4
$a + $count % 4
$a * $test
$a[:9, :1].sum(1, True) + $b[:1, :40].sum(0)
$a.sum($dim, keepdim=True) % 16
$a[$rows].sum(0)[None] % 16
$mask.sum($dim, keepdim=True).to($a.dtype) % 8
F.pad($a, (1, 0)).amax(1, keepdim=True) - $a
F.pad($a, (0, 0, 0, 1)).amin(0) + $a
F.pad($a, (0, 1, 0, 1)).argmax($dim)[:, None].to($a.dtype) % 8
$a.cumsum($dim) % 8
$a.cummax($dim).values
$a.T
$a.flip($dim)
$a.roll($k, $dim)
$a[1:]
$a[-$k:, :-1]
$a[:, ::2]
$a[:$k, :$k]
$a.diagonal()[None]
$a.reshape(1, $a.numel())
$a.T.reshape($a.numel(), 1)
$a.repeat(1, 2)
$a.tril($c)
F.pad($a, (1, $k, $k, 0), value=2)
torch.cat([$a, $a + 1], $dim)
torch.cat([$a, -$a, $a[:, :1]], 1)
torch.cat([$a.flatten(), $b.flatten().to($a.dtype)])[None]
$a.sort(dim=$dim, stable=True).values
$a.sort(dim=$dim, descending=True, stable=True).indices.to($a.dtype) % 8
$a[$a.sum(1).argsort(stable=True)]
torch.unique($a, return_inverse=True)[1].to($a.dtype) % 8
torch.searchsorted($b.flatten().to($a.dtype).sort().values, $a.contiguous()).to($a.dtype) % 8
$a[:, :9].float().T @ $a.float().clamp(-2, 2) % 8
F.conv1d(F.pad($a[:4].float(), (1, 1, 0, 1))[:, None], torch.ones(1, 1, 2))[:, 0] % 8
$a.masked_fill($mask, $k)
$a.masked_scatter($mask, $a.flip(0))
assign($a, $mask, lambda v: $same)
assign($a, $rows, lambda v: $same)
assign($a, (slice(None), $columns), lambda v: $same)
assign($a, (slice(1, None), slice(None, None, 2)), lambda v: $same)
$a.new_zeros($k, $a.shape[1]).index_add(0, $bins, $a) % 8
$a.new_zeros($k, $a.shape[1]).index_add(0, $bins[$rows], $a[$rows]) % 8
$a.new_zeros($k, $k).index_put(($bins[:, None], $a.long() % $k), $a, accumulate=True) % 8
$a.new_zeros($a.shape[0], $k).scatter_reduce(1, $a.long() % $k, $a, $combine) % 8
$a.new_zeros($a.shape[0], $k).scatter(1, $a.long() % $k, $a)
F.pad($b.flatten(), (0, $k))[$a.long() % $k]
F.pad($a, (0, $k)).gather(1, $a.long() % $k)
$b[:, :9][$bins]
F.one_hot($bins, $k).to($a.dtype)
$a - spread($a, offsets_at($rows)) % 4
(jagged($a, offsets_at($rows)).abs() + 1).values()
$a + torch.randint_like($a, 3)
$a[torch.randperm($a.shape[0])]
$a * 2 if $test else $a.flip(0)
""")

# These round, so they may only end a program.
ENDINGS = _lines("""
$a
$a
$a
$a.T
$a > $c
$a.sum()
($a / 4).softmax($dim)
($a / 4).log_softmax(1) + $a
($a / 4).mean($dim)
($a / 4)[$mask].mean()
($a / 4).var(1, correction=0)
($a / 4).tanh().mean(0)
$a[$a > 0].log().mean()
F.layer_norm(F.pad($a / 4, (0, 1), value=0.1), ($a.shape[1] + 1,))
""")

MUTATIONS = _lines("""
y[y > 0] += 1
y[: $a.shape[0]] *= 2
x[x.sum(1) > $c] = $k
x.add_(($a.sum() % 4).to(x.dtype))
""")


def assign(x, where, update):
    x = x.clone()
    x[where] = update(x[where])
    return x


def offsets_at(starts):
    """A segment starts at 0, and at each true element."""
    return F.pad(F.pad(starts, (0, 1), value=True).nonzero()[:, 0], (1, 0))


def segment_reduce(x, offsets, combine):
    return torch.ops.latebind.segment_reduce(x, offsets, combine)


def spread(x, offsets):
    return torch.ops.latebind.segment_expand(segment_reduce(x, offsets, "sum"), offsets, x.shape[0])


def jagged(x, offsets):
    return torch.nested.nested_tensor_from_jagged(x.contiguous(), offsets)


def thinned(x, threshold):
    while x.shape[0] > 3:
        x = x[1::2]
        x = x[x.sum(1) != threshold] + 1
    return x
