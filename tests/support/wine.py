"""Wine 10 from Debian 13, unpacked without root: `python -m tests.support.wine`. rattler and uv fail under Wine 8."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.debian import unpack_debian_packages

DIRECTORY = Path(__file__).parents[2] / ".venv/wine"
WINE = DIRECTORY / "usr/lib/wine/wine64"
WINESERVER = DIRECTORY / "usr/lib/wine/wineserver"


def format_windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    """`directory` holds Windows' Python in `python`, and provision's dependencies in `site`."""

    def __init__(self, directory):
        self.directory = directory
        self.python = directory / "python/python.exe"
        self.variables = {
            **{name: os.environ[name] for name in ("PATH", "HOME")},
            "WINEPREFIX": str(directory / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml=",
            "XDG_RUNTIME_DIR": str(directory),
            "LANG": "C.UTF-8",
            "PYTHONUTF8": "1",
            "PYTHONPYCACHEPREFIX": format_windows_path(directory / "bytecode"),
            "PYTHONPATH": ";".join(map(format_windows_path, (directory / "site", Path(__file__).parents[2]))),
        }

    def run(self, *command, text="", cwd=None, **variables):
        return subprocess.run(
            [WINE, *command], input=text, env=self.variables | variables, cwd=cwd, capture_output=True, text=True
        )


def install_wine():
    unpack_debian_packages(DIRECTORY, "trixie", ["wine64"], dependencies=True)
    libraries = DIRECTORY / "usr/lib/x86_64-linux-gnu"
    patchelf = Path(sys.executable).with_name("patchelf")
    options = ["--set-interpreter", libraries / "ld-linux-x86-64.so.2", "--force-rpath", "--set-rpath", libraries]
    for program in (WINE, WINESERVER.with_name("wineserver64")):
        subprocess.run([patchelf, *options, program], check=True)
    # As the package's own installation script does: Wine loads a system DLL only with this signature after its header.
    zlib = bytearray((DIRECTORY / "usr/x86_64-w64-mingw32/lib/zlib1.dll").read_bytes())
    zlib[64:96] = b"Wine builtin DLL".ljust(32, b"\0")
    (libraries / "wine/x86_64-windows/zlib1.dll").write_bytes(zlib)
    WINESERVER.unlink(missing_ok=True)
    WINESERVER.symlink_to("wineserver64")
    if not (nested := DIRECTORY / "usr/share/wine/wine").exists():  # where a relocated server looks for its code pages
        nested.symlink_to(".")


if __name__ == "__main__":
    install_wine()
