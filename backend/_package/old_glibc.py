"""Links code so that it loads on glibc 2.28, whichever release builds it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from latebind import runtime_ext
from latebind.codegen import cache
from latebind.codegen.toolchain import Toolchain

_FIRST_VERSIONS = {"x86_64": "GLIBC_2.2.5", "aarch64": "GLIBC_2.17"}
# glibc 2.34 moved these into libc, under a new version. Empty libraries say where they used to be.
_MOVED = {
    "libdl.so.2": ("dlclose", "dlerror", "dlopen", "dlsym"),
    "libpthread.so.0": ("pthread_create", "pthread_detach", "pthread_sigmask"),
}


def for_old_glibc(toolchain: Toolchain, architecture: str) -> Toolchain:
    version = _FIRST_VERSIONS[architecture]
    stand_ins = [str(_stand_in(toolchain, name, version)) for name in _MOVED]
    source = runtime_ext.OLD_LIBSTDCXX.read_text(encoding="utf-8")
    own_copies = str(toolchain.object_file(source, [], runtime_ext.SOURCES))
    return replace(
        toolchain,
        command=(*toolchain.command, f'-DLB_OLD_GLIBC="{version}"'),
        always_linked=(own_copies, "-Wl,--push-state,--as-needed", *stand_ins, "-Wl,--pop-state"),
    )


def _stand_in(toolchain: Toolchain, name: str, version: str) -> Path:
    source = "".join(f'extern "C" void {function}() {{}}\n' for function in _MOVED[name])
    script = f"{version} {{ global: {'; '.join(_MOVED[name])}; local: *; }};"

    def build(library: Path) -> None:
        library.with_suffix(".cpp").write_text(source)
        library.with_suffix(".map").write_text(script)
        linking = ["-Xlinker", f"--version-script={library.with_suffix('.map')}", f"-Wl,-soname,{name}"]
        flags = ["-shared", "-nostdlib", "-fvisibility=default", *linking]
        toolchain.run(*flags, library.with_suffix(".cpp"), "-o", library)

    return cache.cached(f"stand-in-{cache.key_of(name, script)}.so", build)
