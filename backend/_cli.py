"""The `latebind` command. Each subcommand imports what it needs, so that it starts sooner."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import latebind
from latebind._mobile import pte
from latebind._package import container, files, summary

_SOURCE_SUFFIXES = (".cpp", ".h", ".cmake", ".swift", ".txt")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        options.command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as `head` does. Python would flush again at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"latebind: {str(error) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="latebind", description="Builds, describes and runs packages.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("compile", help="compile a program saved by torch.export.save")
    command.add_argument("program", type=Path, help="a .pt2 file")
    command.add_argument(
        "-o",
        "--output",
        type=Path,
        help="an .lbp, or a .pte for ExecuTorch; default: the program's name, with .lbp",
    )
    command.add_argument("--target", default="cpu", help="cpu (the default), aarch64 or cuda")
    command.add_argument(
        "--sources",
        action="store_true",
        help="write a folder of C++; default: the program's name, with -sources",
    )
    command.add_argument(
        "--capacity",
        action="append",
        type=_capacity,
        metavar="[OUTPUT=]ROWS",
        help="in a .pte, the room for that output, or for each that has no proven bound",
    )
    command.set_defaults(command=_compile)

    command = commands.add_parser("inspect", help="check and describe a package, running none of its code")
    command.add_argument("package", type=Path)
    command.add_argument("--json", action="store_true", help="print the whole manifest")
    command.set_defaults(command=_inspect)

    command = commands.add_parser("run", help="run a package, which is native code, on NumPy files")
    command.add_argument("package", type=Path)
    command.add_argument("inputs", nargs="*", type=Path, help=".npy files in order, or .npz files by name")
    command.add_argument(
        "-o", "--output", type=Path, help="an .npz file for the outputs; default: print them"
    )
    command.set_defaults(command=_run)

    command = commands.add_parser(
        "runtime", help="write the C library and the NumPy module that run packages"
    )
    command.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    command.add_argument("--target", default="cpu", choices=["cpu", "aarch64"])
    command.set_defaults(command=_runtime)
    return parser


def _capacity(text: str) -> tuple[str | None, int]:
    name, _, rows = text.rpartition("=")
    if not rows.isdecimal():
        raise argparse.ArgumentTypeError(f"expected ROWS or OUTPUT=ROWS, but got {text!r}")
    return name or None, int(rows)


def _check_outputs(outputs: Iterable[Path], inputs: Sequence[Path]) -> None:
    """Before any work. Files are compared by identity, so that no link or other spelling hides one."""
    for output in outputs:
        container.check_replaceable(output)
        for given in inputs:
            if output.exists() and given.exists() and output.samefile(given):
                raise ValueError(f"writing {output} would overwrite the input {given}; name another with -o")


def _compile(options: argparse.Namespace) -> None:
    from latebind._package.building import package
    from latebind._package.saved_programs import load_program

    if options.sources:
        if options.capacity or options.target != "cpu":
            raise ValueError("--sources takes no --capacity or --target; its C++ is for any processor")
        folder = options.output or options.program.parent / f"{options.program.stem}-sources"
        _check_outputs([folder / "model.weights"] if folder.is_dir() else [], [options.program])
        print(latebind.to_sources(load_program(options.program), folder))
        return
    output = options.output or options.program.parent / f"{options.program.stem}.lbp"
    if options.capacity and output.suffix != ".pte":
        raise ValueError("--capacity is for a .pte; the outputs of a package need none")
    outputs = [output]
    if output.suffix == ".pte":
        project = pte.sources_beside(output).rglob("*")
        outputs += [
            pte.library_beside(output),
            *(each for each in project if each.suffix in _SOURCE_SUFFIXES),
        ]
    _check_outputs(outputs, [options.program])
    program = load_program(options.program)
    if output.suffix == ".pte":
        print(latebind.to_executorch(program, output, options.target, capacity=dict(options.capacity or ())))
    else:
        print(package(program, output, options.target))


def _inspect(options: argparse.Namespace) -> None:
    file = files.read(options.package)
    with container.reading(options.package):
        text = json.dumps(file.manifest, indent=2) if options.json else summary.summarise(file)
    print(text)


def _run(options: argparse.Namespace) -> None:
    from latebind._package import arrays

    if options.output:
        _check_outputs([options.output], [*files.parts_of(options.package), *options.inputs])
    package = latebind.load(options.package)
    results = arrays.run(package, options.inputs)
    if options.output:
        arrays.save(options.output, results)
    for name, array in results.items():
        print(f"{name}: {array.dtype}{list(array.shape)}", *([] if options.output else [array]), sep="\n")


def _runtime(options: argparse.Namespace) -> None:
    from latebind import runtime_ext
    from latebind._package import cpu_code, machines

    library = cpu_code.c_library(machines.for_target(options.target))
    sources = {
        "include/latebind/package.h": runtime_ext.C_PACKAGE_HEADER,
        "lib/liblatebind.so": library,
        "python/latebind_runtime.py": runtime_ext.NUMPY_MODULE,
    }
    for name, source in sources.items():
        path = options.output / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with container.replacing(path) as file:
            file.write(source.read_bytes())
        print(path)
