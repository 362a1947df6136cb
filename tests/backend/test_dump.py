"""`LATEBIND_DUMP` and `TORCH_LOGS=output_code` show what a compilation made."""

import logging

import pytest
import torch

import latebind
from latebind.lowering.passes import passes_in, steps_for
from latebind.lowering.targets import CPP

X = torch.tensor([1.0, -2, 3])


def total(x):
    return x[x > 0].sum()


def compile_it(folder):
    assert torch.compile(total, backend="latebind")(X) == 4


def package_it(folder):
    latebind.package(latebind.export(total, (X,)), folder / "model.lbp")


def convert_it(folder):
    latebind.to_executorch(latebind.export(total, (X,)), folder / "model.pte")


@pytest.mark.parametrize("build", [compile_it, package_it, convert_it])
def test_every_stage_is_written_in_order_beside_earlier_dumps(build, tmp_path, monkeypatch):
    (tmp_path / "stages" / "graph_001").mkdir(parents=True)
    monkeypatch.setenv("LATEBIND_DUMP", str(tmp_path / "stages"))
    build(tmp_path)
    files = sorted((tmp_path / "stages" / "graph_002").iterdir())
    texts = {path.name.partition("_")[2]: path.read_text() for path in files}
    names = list(texts)
    assert names[:2] == ["aten.txt", "lowered.ir"] and names[-2:] == ["loops.ir", "source.cpp"]
    assert set(passes_in(steps_for(CPP))) <= {name.split(".")[-2] for name in names}
    assert "filter" in texts["lowered.ir"] and "filter" not in texts["plan_memory.ir"]
    assert "kernel map_0" in texts["loops.ir"] and "void map_0" in texts["source.cpp"]


def test_a_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LATEBIND_DUMP", str(tmp_path / "file"))
    with pytest.raises(Exception, match=r"cannot write its stages to .*file"):
        compile_it(tmp_path)


def test_output_code_is_logged_only_when_asked_for():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("torch._dynamo.__output_code")
    try:
        for is_on in (False, True):
            torch.compiler.reset()
            torch._logging.set_logs(output_code=is_on)
            logger.addHandler(handler)
            compile_it(None)
    finally:
        torch._logging.set_logs()
        logger.removeHandler(handler)
    assert len(messages) == 1 and "void map_0" in messages[0]
