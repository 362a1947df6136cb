"""Builds the scripted models for the platforms that CI leaves out. `scripts/check-platforms` runs it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ziglang
from sources import scripted

ZIG = [sys.executable, "-m", "ziglang", "c++", "-w"]
APPLE_HEADERS = Path(ziglang.__file__).parent / "lib" / "libc" / "include" / "any-darwin-any"
MOST_CODE_BYTES = 300_000


def windows(model):
    mingw = ["x86_64-w64-mingw32-g++-posix"]
    app = model.link(mingw, model.objects(mingw, "windows"), "app.exe", "-static")
    model.check(
        "wine", app, env=os.environ | {"WINEDEBUG": "-all", "WINEPREFIX": f"{model.folder.parent}/wine"}
    )
    return "runs under Wine"


def webassembly(model):
    emscripten = ["em++", "-msimd128", "-fexceptions"]
    settings = "-sNODERAWFS", "-sALLOW_MEMORY_GROWTH"
    app = model.link(emscripten, model.objects(emscripten, "wasm"), "app.js", *settings)
    model.check("node", "--no-experimental-fetch", app)
    return "runs as WebAssembly under Node"


def macos(model):
    zig = [*ZIG, "-target", "aarch64-macos.14.0"]
    model.link(zig, model.objects(zig, "macos"), "mac")
    return "links for macOS"


def ios(model):
    model.objects([*ZIG, "-target", "aarch64-ios.17.0"], "ios", "-isystem", APPLE_HEADERS)
    return "compiles for iOS"


def size(model):
    compiler, library = ["aarch64-linux-gnu-g++"], model.folder / "libmodel.so"
    subprocess.run(
        [*compiler, "-shared", "-s", *model.objects(compiler, "arm", "-fPIC"), "-o", library], check=True
    )
    assert library.stat().st_size < MOST_CODE_BYTES
    return f"is {library.stat().st_size:,} bytes of stripped code for aarch64"


def main():
    checks = {check.__name__: check for check in (windows, webassembly, macos, ios, size)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for write in (scripted.decoder, scripted.detector):
            model = write(Path(scratch) / write.__name__)
            for name in sys.argv[1:] or checks:
                print(f"The {write.__name__} {checks[name](model)}.", flush=True)


if __name__ == "__main__":
    main()
