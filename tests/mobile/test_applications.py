"""Programs with no Python: the example, natively and as aarch64, and the heap in a steady state."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import latebind
from latebind._cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def example():
    """By name: the model, and its program."""
    models = runpy.run_path(str(EXAMPLES / "mobile" / "convert.py"))["models"]()
    return {
        name: (model, latebind.export(model, args, dynamic_shapes=shapes))
        for name, (model, args, shapes) in models.items()
    }


def test_the_example_gives_eagers_results(example, platform, tmp_path):
    for name, (_, program) in example.items():
        latebind.to_executorch(program, tmp_path / f"{name}.pte", platform.target)
    libraries = sorted(tmp_path.glob("*.so"))
    application = platform.build(tmp_path / "example", EXAMPLES / "mobile" / "main.cpp", *libraries)
    result = platform.run(application, tmp_path, tmp_path / "records", LD_DEBUG="files")
    assert "libspectrum.so" in result.stderr
    assert "libtorch" not in result.stderr
    assert "libpython" not in result.stderr

    records = map(json.loads, (tmp_path / "records").read_text().splitlines())
    tensors = (torch.tensor(each["elements"]).view(each["shape"]) for each in records)
    for batch in (1, 7, 10):
        signals, magnitudes = next(tensors), next(tensors)
        assert len(signals) == batch
        # Where int8 rounds differently, an element moves by a step, and the FFT sums a thousand elements.
        assert_close(magnitudes, example["spectrum"][0](signals), rtol=0, atol=0.15)
    for count in (0, 1, 40):
        expected = example["detector"][0](next(tensors), next(tensors))
        assert len(expected[0]) == count
        assert_close([next(tensors) for _ in expected], expected, check_dtype=count > 0)
    assert (tmp_path / "spectrum.pte").stat().st_size < 0.3 * 4 * 645 * 1000


def test_an_aarch64_package_runs_from_c_with_its_xnnpack(aarch64, tmp_path):
    class Head(torch.nn.Linear):
        def forward(self, x, keep):
            return super().forward(x[keep]).relu()

    model, rows = Head(8, 5), {0: Dim("rows")}
    program = latebind.export(model, (torch.randn(6, 8), torch.rand(6) > 0.5), dynamic_shapes=(rows, rows))
    path = latebind.package(program, tmp_path / "head.lbp", "aarch64")
    assert main(["runtime", "-o", str(tmp_path), "--target", "aarch64"]) == 0
    source = Path(__file__).parents[1] / "package" / "run_head.c"
    runtime = f"-I{tmp_path}/include", f"-L{tmp_path}/lib", "-llatebind", f"-Wl,-rpath,{tmp_path}/lib"
    printed = aarch64.run(
        aarch64.build(tmp_path / "head", "-w", "-fpermissive", source, *runtime), path
    ).stdout
    assert_close(
        torch.tensor([[*map(float, printed.split())]]), model(torch.ones(1, 8), torch.tensor([True]))
    )


class Everything(torch.nn.Module):
    """Calls each family of library kernels, on rows that the data chooses."""

    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = torch.nn.Conv2d(4, 8, 3), torch.nn.Conv2d(8, 8, 3, groups=8)
        self.linear = torch.nn.Linear(512, 67)
        self.register_buffer("total", torch.zeros(67))

    def forward(self, images):
        kept = images[images[:, 0, 0, 0] > -0.5]
        features = self.linear(self.depthwise(self.conv(kept).relu()).flatten(1))
        self.total += features.sum(0)
        mixed = F.scaled_dot_product_attention(*[features[None, None]] * 3)
        return torch.fft.fft(features), (mixed * 50).long().unique(), features.T @ features


def test_a_steady_call_makes_no_heap_allocation(example, native, tmp_path):
    programs = {name: program for name, (_, program) in example.items()}
    shapes = ({0: Dim("images", max=200)},)
    programs["everything"] = latebind.export(
        Everything(), (torch.randn(4, 4, 12, 12),), dynamic_shapes=shapes
    )
    paths = [latebind.to_executorch(program, tmp_path / f"{name}.pte") for name, program in programs.items()]
    source = Path(__file__).with_name("count_allocations.cpp")
    counter = native.build(tmp_path / "counter", "-w", source, *tmp_path.glob("*.so"))
    for path in paths:
        first, steady = map(int, native.run(counter, path, "1", "0.1", "0.7").stdout.split())
        assert first > 0  # so the counter works
        assert steady == 0, path.name
