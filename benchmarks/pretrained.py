"""Times pretrained all-MiniLM-L6-v2 and ResNet-18 as packages, beside eager and AOTInductor.

    python benchmarks/pretrained.py [--keep FOLDER] [MODEL ...]

Each rival is built from empty caches, export included, for any batch and length. With --keep, a file that is
in the folder already is loaded instead. The models are downloaded from huggingface.co on the first run.
"""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from rivals import RIVALS, Function, Job
from timing import Work, Worker, take_turns

import latebind

_SAVED: dict[str, tuple[str, Callable[[str], Function]]] = {
    "package": ("model.lbp", latebind.load),
    "aoti": ("model.pt2", lambda path: torch._inductor.aoti_load_package(path)),
}


class SentenceEmbedder(torch.nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.encoder = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return F.normalize((states * attention_mask[..., None]).sum(1), dim=1)


def sentences(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    lengths = torch.linspace(length, length // 2, batch)
    return torch.randint(1000, 30000, (batch, length)), (torch.arange(length) < lengths[:, None]).long()


def resnet() -> torch.nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


@dataclass(frozen=True)
class Pretrained:
    load: Callable[[], torch.nn.Module]
    inputs: Callable[..., tuple[torch.Tensor, ...]]
    sizes: list[tuple[int, ...]]  # the first is the example to export with


MODELS = {
    "minilm": Pretrained(SentenceEmbedder, sentences, [(8, 32), (1, 16), (1, 128), (4, 256)]),
    "resnet18": Pretrained(resnet, lambda batch: (torch.randn(batch, 3, 224, 224),), [(4,), (1,)]),
}


class Contender:
    """Builds in the rival's own process, where `prepare` runs."""

    def __init__(self, rival: str, job: Job, caches: Path) -> None:
        self._rival, self._job, self._caches = rival, job, caches

    def prepare(self, index: int) -> Work:
        args = self._job.calls[index]
        torch.testing.assert_close(self._function(*args), self._job.model(*args), rtol=1e-4, atol=1e-4)
        return Work(self._function, [args])

    @functools.cached_property
    def _function(self) -> Function:
        if self._rival not in _SAVED:
            return self._job.model
        name, load = _SAVED[self._rival]
        path = self._job.folder / name
        if path.exists():
            return load(str(path))
        tempfile.tempdir = str(self._caches)  # where Inductor keeps its precompiled headers
        for variable in ("LATEBIND_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[variable] = str(self._caches / variable)
        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        function = RIVALS[self._rival].build(self._job)
        wall, cpu = time.perf_counter() - wall, sum(os.times()[:4]) - cpu
        path.with_name(f"{name}.txt").write_text(f"{wall:.0f} s ({cpu:.0f} s of CPU)")
        return function


def measure(name: str, folder: Path, caches: Path) -> None:
    pretrained, threads = MODELS[name], torch.get_num_threads()
    torch.set_num_threads(1)  # A process whose OpenMP threads have started cannot fork.
    job = Job(pretrained.load().eval(), [pretrained.inputs(*size) for size in pretrained.sizes], folder)
    torch.set_num_threads(threads)
    workers = {rival: Worker(Contender(rival, job, caches).prepare) for rival in ("package", "eager", "aoti")}
    try:
        for index, size in enumerate(pretrained.sizes):
            for worker in workers.values():
                worker.load(index)
            seconds = take_turns(workers)
            times = ", ".join(
                f"{RIVALS[rival].title} {taken * 1e3:.1f} ms" for rival, taken in seconds.items()
            )
            eager, aoti = (seconds[peer] / seconds["package"] for peer in ("eager", "aoti"))
            print(f"{name} {size}: {times}; {eager:.2f}x eager, {aoti:.2f}x AOTInductor", flush=True)
    finally:
        for worker in workers.values():
            worker.stop()
    for rival, (file, _) in _SAVED.items():
        print(f"{name}: {RIVALS[rival].title} built in {(folder / f'{file}.txt').read_text()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; default: both")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the built files stay")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name in options.models or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            measure(name, folder, Path(scratch))


if __name__ == "__main__":
    main()
