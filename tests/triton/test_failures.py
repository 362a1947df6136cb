"""Bad data raises from the same call, touches no memory that it should not, and leaves the device usable."""

import pytest
import torch

from latebind.lowering.errors import CompileError


def test_a_bad_index_names_itself_and_the_line(target):
    compiled = target.compile(lambda x, index: x[index] + 1)
    x = target.moved(torch.randn(5, 3))
    with pytest.raises(IndexError, match=r"index 1099511627776 .* size 5\n  test_failures.py"):
        compiled(x, target.moved(torch.tensor([0, 1 << 40, 2])))
    torch.testing.assert_close(compiled(x, target.moved(torch.tensor([4, -1, 2]))), x[[4, -1, 2]] + 1)
    assert (target.size_reads, target.status_reads) == (0, 2)


def test_later_kernels_do_not_use_what_a_failed_one_left(target):
    def gathered_twice(x, table, index, total):
        total.add_(x[table[index].cumsum(0)].sum())

    compiled, total = target.compile(gathered_twice), target.moved(torch.zeros(()))
    with pytest.raises(IndexError, match="index 9 "):
        compiled(*target.moved((torch.randn(4), torch.full((3,), 1 << 40), torch.tensor([0, 9]))), total)
    assert total == 0


def test_a_row_that_the_mask_drops_raises_nothing(target):
    def summed(x, index):
        return x[index[index < len(x)]].sum()

    target.check(summed, [(torch.randn(5), torch.tensor(index)) for index in ([0, 1 << 40, 3], [0, -9, 3])])
    assert target.size_reads == 0


def test_a_check_on_a_count_runs_on_the_device(target):
    compiled = target.compile(lambda x, y: (x[x > 0] * y[y > 0]).view(2).sum())
    x, y = target.moved((torch.tensor([1.0, -1, 2, -3]), torch.tensor([1.0, 1, 2, -3])))
    assert compiled(x, x.clone()) == 5
    with pytest.raises(RuntimeError):
        compiled(x, y)
    target.assert_cubins()


def test_bad_offsets(target):
    def pooled(values, offsets):
        return torch.nested.nested_tensor_from_jagged(values, offsets).sum(1)

    with pytest.raises(RuntimeError, match="offsets"):
        target.compile(pooled)(*target.moved((torch.randn(5, 2), torch.tensor([0, 1 << 40, 5]))))


def test_cpu_inputs_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(Exception, match="TRITON_INTERPRET=1") as caught:
        torch.compile(lambda x: x + 1, backend="latebind", options={"target": "triton"})(torch.ones(3))
    assert isinstance(caught.value.inner_exception, CompileError)
