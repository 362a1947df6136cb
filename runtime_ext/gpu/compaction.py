"""The second half of a filter: lists the rows that the first half marked, in order."""

import torch
import triton.language as tl

from latebind.runtime_ext.gpu.call import MOST_PARTS
from latebind.runtime_ext.gpu.kernel import kernel

_PARTS = tl.constexpr(MOST_PARTS)


@kernel(torch.int64, torch.int64, torch.bool, torch.int64, block=1024)
def list_rows(
    board: tl.tensor,
    out: tl.tensor,
    marks: tl.tensor,
    tallies: tl.tensor,
    slot: tl.tensor,
    each: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`tallies` holds each part's count and end. A part's place is the sum of the counts before it."""
    if tl.load(board) != 0:
        return
    part, earlier = tl.program_id(0), tl.arange(0, _PARTS)
    place = tl.sum(tl.load(tallies + 2 * earlier, earlier < part, 0))
    stop = tl.load(tallies + 2 * part + 1)
    for first in range(part.to(tl.int64) * each, stop, BLOCK):
        rows = first + tl.arange(0, BLOCK).to(tl.int64)
        kept = tl.load(marks + rows, rows < stop, 0).to(tl.int32)
        tl.store(out + place + tl.cumsum(kept, 0) - 1, rows, kept != 0)
        place += tl.sum(kept)
    if part == tl.num_programs(0) - 1:
        tl.store(board + slot, place)
