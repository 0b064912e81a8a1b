"""Debian packages, unpacked without root."""

import subprocess
from pathlib import Path

CUDA_11 = Path(__file__).parents[2] / ".venv/cuda-11"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpack_debian_packages(directory, suite, packages, *, dependencies):
    """Download from the mirror that this machine uses, with a private apt state."""
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirror = next(uri for uri in subprocess.check_output(query, text=True).split() if uri.endswith("/debian/"))
    state = directory / "apt"
    for name in ("lists/partial", "archives/partial", "empty"):
        (state / name).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {suite} main non-free\n")
    paths = {"State": "", "State::status": "status", "Cache": "", "Etc::SourceList": "sources.list"}
    paths["Etc::SourceParts"] = "empty"
    apt = ["apt-get", "-qq", "-oDebug::NoLocking=1", *(f"-oDir::{key}={state / name}" for key, name in paths.items())]
    subprocess.run([*apt, "update"], check=True)
    action = ["install", "--download-only", "--no-install-recommends"] if dependencies else ["download"]
    subprocess.run([*apt, *action, *packages], check=True, cwd=state / "archives")
    for archive in state.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, directory], check=True)
        archive.unlink()


if __name__ == "__main__":  # `python -m tests.support.debian` unpacks CUDA 11.8
    unpack_debian_packages(CUDA_11, "bookworm", ["nvidia-cuda-toolkit", "nvidia-cuda-dev"], dependencies=False)
    for archive in CUDA_11.rglob("*_static*.a"):  # 2.5 GB
        if archive.name != "libcudart_static.a":
            archive.unlink()
