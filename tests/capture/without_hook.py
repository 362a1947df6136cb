"""Runs tests with hooks left out: python -m capture.without_hook HOOK[,HOOK] TEST [HOOK[,HOOK] TEST ...]

Hooks are installed once, so each pair has a process of its own. They are forked, to import PyTorch only once.
The last line has pytest's exit status for each. The hook `none` leaves them all in.
"""

import importlib
import json
import multiprocessing
import pkgutil
import sys

import pytest
import torch

from latebind._torch_private import patches


def run(hooks, test):
    assert "latebind._registration" not in sys.modules
    # This rebuilds PyTorch's thread pool after the fork. Autograd's threads would race to do so, and abort.
    torch.set_num_threads(1)
    for hook in set(hooks.split(",")) - {"none"}:
        modules = pkgutil.walk_packages(patches.__path__, f"{patches.__name__}.")
        (name,) = (each.name for each in modules if each.name.endswith(f".{hook}"))
        importlib.import_module(name).install = lambda *args: None
    sys.exit(pytest.main(["--quiet", "--tb=line", "--exitfirst", "-p", "no:cacheprovider", test]))


def main(arguments):
    torch.set_num_threads(1)  # Threads would not survive a fork.
    for name in ("hypothesis", "torchvision", "latebind._pipeline", "latebind._capture.dynamo"):
        importlib.import_module(name)
    # A first compilation imports much. It takes no gradient, since autograd would then forbid forks.
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(3))
    statuses = []
    for hooks, test in zip(arguments[::2], arguments[1::2], strict=True):
        process = multiprocessing.get_context("fork").Process(target=run, args=(hooks, test))
        process.start()
        process.join()
        statuses.append(process.exitcode)
    print(json.dumps(statuses))


if __name__ == "__main__":
    main(sys.argv[1:])
