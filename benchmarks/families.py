"""Times a batch of small SVDs, and flex attention over packed documents, beside eager and Inductor.

python benchmarks/families.py
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from timing import Work, Worker, race
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

ROUNDS = 15
RIVALS: dict[str, Callable[[Any], Any]] = {
    "latebind": functools.partial(torch.compile, backend="latebind", fullgraph=True),
    "eager": lambda function: function,
    "Inductor": functools.partial(torch.compile, fullgraph=True),
}


def small_svds(rival: str) -> Work:
    matrices = torch.randn(10_000, 3, 3)
    run = RIVALS[rival](lambda a: torch.linalg.svd(a))
    u, values, vh = run(matrices)
    torch.testing.assert_close(u * values[:, None] @ vh, matrices)
    return Work(run, [(matrices,)])


def packed_documents(rival: str) -> Work:
    """Causal attention within 16 documents of 4,096 tokens in all, with 8 heads of 64."""
    documents = torch.zeros(4096).index_fill(0, torch.randperm(4096)[:15], 1).cumsum(0).long()

    def is_visible(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return (documents[row] == documents[column]) & (column <= row)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
        return flex_attention(query, key, value, block_mask=mask)

    mask = create_block_mask(is_visible, None, None, 4096, 4096, "cpu")
    args = tuple(torch.randn(1, 8, 4096, 64) for _ in range(3))
    run, places = RIVALS[rival](attend), torch.arange(4096)
    expected = F.scaled_dot_product_attention(*args, is_visible(places, places, places[:, None], places))
    torch.testing.assert_close(run(*args), expected)
    return Work(run, [args])


def main() -> None:
    torch.set_grad_enabled(False)
    for prepare in (small_svds, packed_documents):
        seconds = race({rival: Worker(functools.partial(prepare, rival)) for rival in RIVALS}, ROUNDS)
        ours = seconds.pop("latebind")
        peers = ", ".join(
            f"{rival} {each * 1e3:.2f} ms ({each / ours:.2f}x)" for rival, each in seconds.items()
        )
        print(f"{prepare.__name__}: latebind {ours * 1e3:.2f} ms, {peers}")


if __name__ == "__main__":
    main()
