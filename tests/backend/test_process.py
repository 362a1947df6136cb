"""Threads, forks, weights and the libraries that a process loads."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import torch

from support import assert_agrees


def run_script(script, tmp_path):
    path = tmp_path / "script.py"
    path.write_text(textwrap.dedent(script))
    result = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_threads_share_one_compiled_function():
    def select(x):
        return x[x > 0].cumsum(0) * 2, (x < 0).nonzero()

    fast = torch.compile(select, backend="latebind", fullgraph=True, dynamic=True)
    inputs = [torch.randint(-9, 9, (50_000 * scale,)) for scale in (1, 2, 3, 4)] * 10
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(fast, inputs)), [select(x) for x in inputs])


def test_results_do_not_depend_on_the_number_of_threads():
    def propagate(x, target, keep):
        return torch.zeros(50, 32).index_add(0, target[keep], x[keep]), x[x > 0].sum(), x.sum(0)

    fast = torch.compile(propagate, backend="latebind", fullgraph=True)
    args, results = (torch.randn(30_000, 32), torch.randint(50, (30_000,)), torch.rand(30_000) > 0.3), []
    before = torch.get_num_threads()
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(fast(*args))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)
    torch.testing.assert_close(results[0], propagate(*args), rtol=1e-4, atol=1e-3)


def test_a_process_can_fork_after_a_parallel_call(tmp_path):
    run_script(
        """
        import multiprocessing, sys, torch

        def select(x):
            return x[x > 0].exp()

        def check():
            torch.testing.assert_close(fast(x), select(x))

        torch.set_num_threads(2)
        fast, x = torch.compile(select, backend="latebind"), torch.randn(1_000_000)
        check()
        child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0
        check()
        assert not any(name.startswith("executorch") for name in sys.modules)
        """,
        tmp_path,
    )


def test_the_default_sees_every_change_to_a_weight():
    convolution, linear = torch.nn.Conv1d(4, 4, 3, groups=4, padding=1), torch.nn.Linear(64, 48)

    def layers(x):
        return linear(convolution(x[x[:, 0, 0] > 0]))

    fast, calls = torch.compile(layers, backend="latebind"), [(torch.randn(30, 4, 64),)]
    for change in (
        lambda w: None,
        lambda w: w.detach().mul_(-2),
        lambda w: w.data.copy_(torch.randn_like(w)),
    ):
        change(convolution.weight), change(linear.weight)
        assert_agrees(fast, layers, calls, rtol=1e-4, atol=1e-4)


def test_frozen_weights_are_packed_once(tmp_path):
    run_script(
        """
        import torch

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = torch.nn.Linear(64, 48)

            def forward(self, x):
                return self.linear(x[x[:, 0] > 0])

        torch.set_grad_enabled(False)
        model, x = Model(), torch.randn(100, 64)
        frozen = torch.compile(model, backend="latebind", options={"freeze": True})
        for rows in (x, -x.abs(), torch.cat([x[:1].abs(), -x[1:].abs()])):
            torch.testing.assert_close(frozen(rows), model(rows))

        # Only the packed copy still holds the old weights.
        expected = model(x)
        model.linear.weight.data.zero_()
        torch.testing.assert_close(frozen(x), expected)
        """,
        tmp_path,
    )
