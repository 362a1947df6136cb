"""Times a decoding step of pretrained SmolLM2 as a package, beside CTranslate2 and the speed of memory.

    python benchmarks/decoding.py [--keep FOLDER]

With --keep, a file that is in the folder already is loaded instead. The model is downloaded from
huggingface.co on the first run.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from timing import Work, Worker, race
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import latebind

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The harbour was quiet that morning, and the only boat"
# The difference between these numbers of tokens leaves the prompt's time out.
FEW, MANY = 4, 36
PROBE_BYTES = 512 << 20
ROUNDS = 15


class Greedy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    def forward(self, ids: Tensor, count: Tensor) -> Tensor:
        cache = DynamicCache(config=self.net.config)
        tokens = [self._next(ids, cache)]
        for _ in range(count - 1):
            tokens.append(self._next(tokens[-1], cache))
        return torch.cat(tokens, 1)

    def _next(self, ids: Tensor, cache: DynamicCache) -> Tensor:
        return self.net(ids, None, None, cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)


def use_every_bit(model: nn.Module) -> None:
    """The model was saved in bfloat16, so as it is, a package would pack its weights in 16 bits."""
    for weight in model.parameters():
        weight.mul_(1 + 2**-20)


def quantise(model: nn.Module) -> None:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


VARIANTS: dict[str, Callable[[nn.Module], object]] = {
    "float32": use_every_bit,
    "float32-as-saved": lambda model: None,
    "int8": quantise,
}


def prompt() -> Tensor:
    return AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids


def build(name: str, path: Path) -> None:
    if name == "ctranslate2-int8":
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(NAME).convert(str(path), quantization="int8")
        return
    model, example = Greedy().eval(), (prompt(), torch.tensor(MANY))
    VARIANTS[name](model)
    latebind.package(latebind.export(model, example), path)
    torch.testing.assert_close(latebind.load(path)(*example), model(*example))


def decoding(name: str, path: Path, count: int) -> Work:
    if name in VARIANTS:
        return Work(latebind.load(path), [(prompt(), torch.tensor(count))])
    from ctranslate2 import Generator

    engine = Generator(str(path), intra_threads=torch.get_num_threads())
    tokens = AutoTokenizer.from_pretrained(NAME).tokenize(PROMPT)
    limits = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
    return Work(lambda: engine.generate_batch([tokens], **limits))


def measure(folder: Path) -> None:
    names = [*VARIANTS, "ctranslate2-int8"]
    for name in names:
        if not (folder / name).exists():  # A process whose OpenMP threads have started cannot fork.
            builder = multiprocessing.get_context("fork").Process(target=build, args=(name, folder / name))
            builder.start()
            builder.join()
            if builder.exitcode:
                raise SystemExit(f"{name} could not be built")
    workers = {"memory": Worker(lambda: Work(torch.rand(PROBE_BYTES // 4).sum))}
    for name in names:
        for count in (FEW, MANY):
            workers[f"{name} {count}"] = Worker(functools.partial(decoding, name, folder / name, count))
    seconds = race(workers, ROUNDS)
    steps = {x: (seconds[f"{x} {MANY}"] - seconds[f"{x} {FEW}"]) / (MANY - FEW) for x in names}
    for name, step in steps.items():
        print(f"{name}: {step * 1e3:.1f} ms a token, {steps['float32'] / step:.2f}x float32")
    bandwidth = PROBE_BYTES / seconds["memory"]
    rate = sum(weight.nbytes for weight in Greedy().parameters()) / steps["float32"]
    print(
        f"float32 reads {rate / 1e9:.1f} GB/s, {rate / bandwidth:.0%} of a sum's {bandwidth / 1e9:.1f} GB/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the built files stay")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        measure(folder)


if __name__ == "__main__":
    main()
