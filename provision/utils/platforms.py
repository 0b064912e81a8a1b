"""The platforms that an environment can be locked for."""

import msgspec


class Platform(msgspec.Struct, frozen=True, kw_only=True):
    os: str
    machine: str
    cuda_target: str  # the directory under `targets/` in NVIDIA's layout

    @property
    def gcc_triplet(self) -> str:
        return f"{self.machine}-conda-linux-gnu"


PLATFORMS = {
    "linux-64": Platform(os="linux", machine="x86_64", cuda_target="x86_64-linux"),
    "linux-aarch64": Platform(os="linux", machine="aarch64", cuda_target="sbsa-linux"),
    "win-64": Platform(os="windows", machine="x86_64", cuda_target="x64"),
}


def is_windows(platform: str | None) -> bool:
    return platform == "win-64"
