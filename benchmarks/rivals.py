"""Every way to run a model, ours and the peers', and which of them do the same job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from workloads import Calls, Workload

Function = Callable[..., Any]


@dataclass(frozen=True)
class Job:
    model: torch.nn.Module
    calls: Calls  # the first is the example, and together they show which dimensions vary
    folder: Path

    def export(self, exporter: Function, bounded: bool = False, **options: Any) -> Any:
        """`bounded` gives each dimension the largest size seen, as a planned runtime needs."""

        def dimension(sizes: set[int]) -> Any:
            least = 1 if 1 in sizes else None
            return Dim.DYNAMIC(min=least, max=max(sizes)) if bounded else Dim.AUTO(min=least)

        def varying(*tensors: torch.Tensor) -> dict[int, Any] | None:
            axes = map(set, zip(*(tensor.shape for tensor in tensors), strict=True))
            return {axis: dimension(sizes) for axis, sizes in enumerate(axes) if len(sizes) > 1} or None

        shapes = tuple(varying(*column) for column in zip(*self.calls, strict=True))
        return exporter(self.model, self.calls[0], dynamic_shapes=shapes, **options)


def package(job: Job) -> Function:
    import latebind

    return latebind.load(latebind.package(job.export(latebind.export), job.folder / "model.lbp"))


def mobile(job: Job) -> Function:
    import latebind

    program = job.export(latebind.export, bounded=True)
    return latebind.load(latebind.to_executorch(program, job.folder / "model.pte"))


def aoti(job: Job) -> Function:
    path = str(job.folder / "model.pt2")
    torch._inductor.aoti_compile_and_package(job.export(torch.export.export), package_path=path)
    return torch._inductor.aoti_load_package(path)


def onnxruntime(job: Job) -> Function:
    import onnxruntime

    path, settings = job.folder / "model.onnx", onnxruntime.SessionOptions()
    job.export(torch.onnx.export, f=path)
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings)
    names = [value.name for value in session.get_inputs()]

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        feeds = {name: tensor.numpy() for name, tensor in zip(names, args, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feeds)]

    return run


def openvino(job: Job) -> Function:
    import openvino

    path = job.folder / "model.onnx"
    job.export(torch.onnx.export, f=path)
    # Unless told otherwise, it computes in bfloat16 where it can.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        results = request.infer([tensor.numpy() for tensor in args], share_inputs=True)
        return [torch.from_numpy(result) for result in results.to_tuple()]

    return run


def ctranslate2(job: Job) -> Function:
    import ctranslate2

    converter = ctranslate2.converters.TransformersConverter(job.model.checkpoint)
    return job.model.ctranslate2(ctranslate2, converter.convert(str(job.folder / "model")))


def executorch(job: Job) -> Function:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.runtime import Runtime

    lowered = to_edge_transform_and_lower(
        job.export(torch.export.export, bounded=True),
        partitioner=[XnnpackPartitioner()],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    path = job.folder / "model.pte"
    path.write_bytes(lowered.to_executorch().buffer)
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    # The method does not keep its program alive.
    return lambda *args, _program=program: method.execute(args)


def compiled(**settings: Any) -> Callable[[Job], Function]:
    return lambda job: torch.compile(job.model, dynamic=True, **settings)


@dataclass(frozen=True)
class Rival:
    title: str
    build: Callable[[Job], Function]
    keeps_an_arena: bool = False  # so the memory that a call adds says nothing
    stands_in_for: str | None = None  # whose cache it shares, unless that rival fails
    needs_method: str | None = None  # that is written for each model, and that some lack

    def can_run(self, workload: Workload) -> bool:
        return self.needs_method is None or hasattr(workload.make_model, self.needs_method)


RIVALS = {
    "compile": Rival("latebind", compiled(backend="latebind", fullgraph=True)),
    "package": Rival("latebind", package),
    "mobile": Rival("latebind", mobile, keeps_an_arena=True),
    "eager": Rival("Eager", lambda job: job.model),
    "inductor": Rival("Inductor", compiled(fullgraph=True)),
    "inductor_breaks": Rival("Inductor, breaks", compiled(), stands_in_for="inductor"),
    "rewritten": Rival(
        "Inductor, rewritten",
        lambda job: torch.compile(job.model.rewritten, dynamic=True),
        needs_method="rewritten",
    ),
    "aoti": Rival("AOTInductor", aoti),
    "onnxruntime": Rival("ONNX Runtime", onnxruntime, keeps_an_arena=True),
    "openvino": Rival("OpenVINO", openvino, keeps_an_arena=True),
    "ctranslate2": Rival("CTranslate2", ctranslate2, keeps_an_arena=True, needs_method="ctranslate2"),
    "executorch": Rival("ExecuTorch", executorch, keeps_an_arena=True),
}
PEERS_OF = {
    "compile": ("eager", "inductor", "inductor_breaks", "rewritten"),
    "package": ("eager", "aoti", "onnxruntime", "openvino", "ctranslate2"),
    "mobile": ("eager", "executorch", "onnxruntime"),
}
