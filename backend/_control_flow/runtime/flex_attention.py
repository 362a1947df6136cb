"""`flex_attention` as loops over tiles of queries and keys. It visits only the tiles that the mask leaves.

Only one tile's scores exist at a time. Tiles have a fixed size, at which `vmap` can apply any mod.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from latebind._control_flow.redirection import reentrant
from latebind._control_flow.runtime.scans import stacked_steps
from latebind._torch_private.symbols import Size, known, require

Function = Callable[..., Any]
_BLOCK = 128


def _blocks_in(length: Size, block: int) -> Size:
    return (length + block - 1) // block


def _at_every_point(mod: Function, indices: list[Tensor], *scores: Tensor) -> Tensor:
    """A mod takes one batch, head, query and key at a time."""
    for dim in reversed(range(4)):
        mod = torch.vmap(mod, (*[0] * len(scores), *(0 if n == dim else None for n in range(4))))
    with reentrant():
        return mod(*scores, *indices)


def _listed(blocks: Tensor) -> list[Tensor]:
    """For each row of a matrix of flags: how many are set, and their columns before the others."""
    order = blocks.int().argsort(dim=-1, descending=True, stable=True)
    return [blocks.sum(-1).int(), order.int()]


def create_block_mask(
    mask_mod: Function,
    B: Size | None,
    H: Size | None,
    Q_LEN: Size,
    KV_LEN: Size,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = _BLOCK,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    **_: Any,
) -> flex.BlockMask:
    device = device or torch.accelerator.current_accelerator() or "cpu"
    height, width = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    down, across = _blocks_in(Q_LEN, height), _blocks_in(KV_LEN, width)
    shape = 1 if B is None else B, 1 if H is None else H, down, across

    def count_in(tile: Tensor) -> Tensor:
        rows = torch.arange(height, device=device) + tile // across % down * height
        columns = torch.arange(width, device=device) + tile % across * width
        head = tile[None] // (down * across)
        points = [head // shape[1], head % shape[1], rows.clamp(max=Q_LEN - 1), columns.clamp(max=KV_LEN - 1)]
        mask = _at_every_point(mask_mod, points) & (rows < Q_LEN)[:, None] & (columns < KV_LEN)
        return mask.sum(dtype=torch.int32)

    with reentrant():
        counts = torch.vmap(count_in)(torch.arange(math.prod(shape), device=device)).view(shape)
    full = counts == (height * width if separate_full_blocks else -1)
    partial = (counts > 0) & ~full
    by_query, by_key = (
        [*_listed(a), *(_listed(b) if separate_full_blocks else [None] * 2)]
        for a, b in ((partial, full), (partial.mT, full.mT))
    )
    parts: Any = (Q_LEN, KV_LEN), *by_query, *by_key, (height, width), mask_mod
    return flex.BlockMask(*parts)


def _visible_tiles(mask: flex.BlockMask, across: Size) -> Tensor:
    """[batch or 1, tiles of queries, tiles of keys]: whether any head has to visit it."""
    lists = (mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)
    visits = mask.kv_indices.new_zeros(*mask.kv_indices.shape[:-1], across)
    for counts, columns in lists:
        if counts is not None and columns is not None:
            is_listed = torch.arange(columns.shape[-1], device=columns.device) < counts.unsqueeze(-1)
            visits = visits.scatter_add(-1, columns.long().where(is_listed, 0), is_listed.to(visits.dtype))
    return (visits[(None,) * (4 - visits.dim())] > 0).any(1)


class _Softmax(NamedTuple):
    """A weighted sum over the keys so far. `total` and `weighted` are relative to the highest score."""

    highest: Tensor
    total: Tensor
    weighted: Tensor

    def with_keys(self, scores: Tensor, values: Tensor) -> _Softmax:
        highest = self.highest.maximum(scores.detach().amax(-1, keepdim=True))
        base = highest.where(highest != -math.inf, 0)
        weights, decay = (scores - base).exp(), (self.highest - base).exp()
        total = self.total * decay + weights.sum(-1, keepdim=True)
        return _Softmax(highest, total, self.weighted * decay + weights @ values)

    def results(self) -> list[Tensor]:
        """The mean, the log of the sum, and the highest score. A query that sees no key gives 0."""
        total = self.total.where(self.total != 0, 1)
        return [self.weighted / total, (self.highest + total.log())[..., 0], self.highest[..., 0]]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: flex.BlockMask | None = None,
    scale: Any = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    (batch, _, queries, width), keys, device = query.shape, key.shape[2], query.device
    heads, wide = int(query.shape[1]), torch.promote_types(query.dtype, torch.float32)
    require(
        enable_gqa or heads == key.shape[1], "query and key must have the same number of heads", ValueError
    )
    require(
        (key.shape[0] == batch) | (key.shape[0] == 1), "query and key must have one batch size", ValueError
    )
    require(keys > 0, "flex_attention needs at least one key", IndexError)
    scale = 1 / torch.sym_sqrt(width) if scale is None else scale
    # Eager applies `mask_mod` alone, so blocks without one hide nothing.
    mask_mod = None if block_mask is None or block_mask.mask_mod is flex.noop_mask else block_mask.mask_mod
    height, breadth = block_mask.BLOCK_SIZE if block_mask and mask_mod else (_BLOCK, _BLOCK)
    down, across = _blocks_in(queries, height), _blocks_in(keys, breadth)
    visible = torch.ones(1, down, across, dtype=torch.bool, device=device)
    if block_mask and mask_mod:
        for made_for, given in zip(block_mask.seq_lengths, (queries, keys), strict=True):
            require(made_for == given, "the block mask was made for other lengths", ValueError)
        visible = _visible_tiles(block_mask, across)
    steps, roots = functools.partial(torch.arange, device=device), [score_mod, mask_mod]

    def tile_of(x: Tensor, item: Tensor, places: Tensor) -> Tensor:
        """The last tile repeats the last row, so that all have one size."""
        own_heads = steps(heads)[:, None] // (heads // x.shape[1])
        return x[item.clamp(max=x.shape[0] - 1), own_heads, places.clamp(max=x.shape[2] - 1)].to(wide)

    def attend(_: Any, number: Size) -> tuple[Any, list[Tensor]]:
        position = steps(1) + number
        item, rows = position // down, steps(height) + position % down * height
        tiles = visible[item.clamp(max=visible.shape[0] - 1), position % down][0].nonzero()[:, 0]
        q = tile_of(query, item, rows) * scale

        def add_tile(so_far: _Softmax, n: Size) -> tuple[_Softmax, Any]:
            columns = steps(breadth) + tiles.select(0, n) * breadth
            points = [item, steps(heads), rows.clamp(max=queries - 1), columns.clamp(max=keys - 1)]
            scores, is_seen = q @ tile_of(key, item, columns).mT, columns < keys
            if score_mod is not None:
                scores = _at_every_point(score_mod, points, scores[None])[0].to(wide)
            if mask_mod is not None:
                is_seen = is_seen & _at_every_point(mask_mod, points)[0]
            return so_far.with_keys(scores.where(is_seen, -math.inf), tile_of(value, item, columns)), ()

        total, weighted = (q.new_zeros(heads, height, each) for each in (1, value.shape[3]))
        nothing = _Softmax(torch.full_like(total, -math.inf), total, weighted)
        return (), stacked_steps(tiles.shape[0], add_tile, nothing, roots)[0].results()

    def whole(tiles: Tensor) -> Tensor:
        rows = steps(queries)
        return tiles[
            steps(batch)[:, None, None] * down + rows // height, steps(heads)[:, None], rows % height
        ]

    result, *statistics = map(whole, stacked_steps(batch * down, attend, (), roots)[1])
    result = result.to(query.dtype)
    if not known(query.stride(1) >= query.stride(2)):  # The result lies as the queries do.
        result = result.transpose(1, 2).contiguous().transpose(1, 2)
    if return_aux is not None:
        pairs = zip(statistics, (return_aux.lse, return_aux.max_scores), strict=True)
        return result, flex.AuxOutput(*(each if is_wanted else None for each, is_wanted in pairs))
    return (result, statistics[0]) if return_lse else result


REPLACEMENTS: dict[Function | str, Function] = {
    flex.create_block_mask: create_block_mask,
    flex.flex_attention: flex_attention,
}
