"""The files that a project needs to build a program with another toolchain."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from latebind import runtime_ext
from latebind.codegen.cpp import CppProgram
from latebind.codegen.needs import Needs
from latebind.codegen.toolchain import Runtime, uses_eigen
from latebind.runtime_ext.libraries import eigen_folder

RUNTIME = Runtime(*runtime_ext.FOLDERS)
_EIGEN_MODULES = "Cholesky Core Eigenvalues Geometry Householder Jacobi LU QR SVD misc plugins"
# The two ways in which a kernel names a function of XNNPACK.
_XNNPACK_FUNCTION = re.compile(r'(?<!#define )\bLB_FIND\((\w+)\)|"xnn_(\w+)"')

_SWIFT_PACKAGE = """\
// swift-tools-version:5.9
// Add this folder to an application as a local package. Only a local one may set the flags below, without
// which results would not be PyTorch's.
import PackageDescription

let package = Package(
    name: {name},
    platforms: [.iOS(.v17), .macOS(.v14)],
    products: [.library(name: {name}, targets: [{name}])],
    dependencies: [{packages}],
    targets: [
        .target(
            name: {name},
            dependencies: [{products}],
            path: ".",
            exclude: {excluded},
            sources: {sources},
            publicHeadersPath: {public},
            cxxSettings: [
{settings}
            ]
        )
    ],
    cxxLanguageStandard: .cxx17
)
"""


def needs_of(codes: Sequence[CppProgram]) -> Needs:
    """Of all the methods together. They are built in as many parts as the first is."""
    headers = tuple(sorted({header for code in codes for header in code.needs.headers}))
    return Needs(headers, codes[0].needs.parts, any(code.needs.float64_routines for code in codes))


def renamed(code: CppProgram, symbol: str) -> str:
    """The source of a program that is linked with others."""
    return f"#undef latebind_program\n#define latebind_program {symbol}\n{code.source}"


def xnnpack_functions(runtime_files: Iterable[Path]) -> list[str]:
    texts = (path.read_text(encoding="utf-8") for path in runtime_files)
    return sorted(
        {f"xnn_{found[1] or found[2]}" for text in texts for found in _XNNPACK_FUNCTION.finditer(text)}
    )


def eigen_files(runtime_files: Sequence[Path]) -> dict[str, bytes]:
    """The headers of the modules that the kernels use, if they use any. Each carries its licence, MPL 2.0."""
    if not uses_eigen(runtime_files):
        return {}
    root, modules = eigen_folder() / "Eigen", _EIGEN_MODULES.split()
    paths = [
        *(root / name for name in modules),
        *(x for name in modules for x in (root / "src" / name).rglob("*")),
    ]
    return {
        f"eigen/{x.relative_to(root.parent).as_posix()}": x.read_bytes() for x in sorted(paths) if x.is_file()
    }


@dataclass(frozen=True)
class SwiftPackage:
    name: str
    public_headers: str
    header_folders: Sequence[str]
    flags: Sequence[str]
    # Swift's expressions for each package that it needs, and for the products that it takes from them.
    packages: Sequence[str] = ()
    products: Sequence[str] = ()

    def manifest(self, files: Mapping[str, object], sources: Sequence[str]) -> bytes:
        """`Package.swift`, for a folder of these files."""
        tops = {name.partition("/")[0] for name in files}
        used = {name.partition("/")[0] for name in (*sources, self.public_headers, *self.header_folders)}
        settings = [
            *(f".headerSearchPath({json.dumps(each)})" for each in self.header_folders if each in tops),
            f".unsafeFlags({json.dumps(list(self.flags))})",
        ]
        return _SWIFT_PACKAGE.format(
            name=json.dumps(self.name),
            packages=", ".join(self.packages),
            products=", ".join(self.products),
            excluded=json.dumps(sorted(tops - used)),
            sources=json.dumps(list(sources)),
            public=json.dumps(self.public_headers),
            settings=",\n".join(f"{' ' * 16}{each}" for each in settings),
        ).encode()
