"""Times `explain` on large logs, and `doctor` beside torch's `collect_env`.

python benchmarks/diagnose.py explain
python benchmarks/diagnose.py doctor [PYTHON]     # a Python that has torch; default: this one
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

LOGS = Path(__file__).parents[1] / "tests/data/logs"
PROVISION = [sys.executable, "-m", "provision"]
MB = 10**6
ROUNDS = 3


def measure(command: list[str], *, cpu: bool = False) -> tuple[float, float, str]:
    """Seconds on the clock or of CPU time, peak megabytes, and standard output."""
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    output = child.stdout.read()
    usage = os.wait4(child.pid, 0)[2]
    seconds = usage.ru_utime + usage.ru_stime if cpu else time.perf_counter() - start
    return seconds, usage.ru_maxrss * 1024 / MB, output


def generate_log_shapes() -> dict[str, tuple[Callable[[int], str], str, int]]:
    """For each kind of log: its nth stretch, its encoding, and its full size."""
    build = (LOGS / "successful-cmake.log").read_text() + (LOGS / "successful-pip.log").read_text()
    stamped = "".join(f"2026-04-23T04:05:25.4057486Z \x1b[32m{line}\x1b[0m\r\n" for line in build.splitlines())
    header = "/env/lib/python3.12/site-packages/torch/include/ATen/core/TensorBody.h"
    warning = f'{header}(%d): warning #177-D: variable "x" was declared but never referenced\n    int x;\n        ^\n\n'
    error = 'kernels.cu(%d): error: identifier "tile" is undefined\n    tile[0] = 1;\n    ^\n\n'
    return {
        "build log": (lambda number: build.replace("kernel", f"kernel{number}"), "utf-8", 200 * MB),
        "with CI timestamps and colours": (lambda number: stamped, "utf-8", 200 * MB),
        "UTF-16": (lambda number: build, "utf-16", 200 * MB),
        "nothing but warnings": (lambda number: warning % number, "utf-8", 200 * MB),
        "nothing but errors": (lambda number: error % number, "utf-8", 200 * MB),
        "one line": (lambda number: build.replace("\n", " "), "utf-8", 10 * MB),
    }


def write_log(path: Path, stretch: Callable[[int], str], encoding: str, size: int) -> None:
    with path.open("w", encoding=encoding, newline="") as file:
        written = number = 0
        while written < size:
            written += file.write(stretch(number := number + 1)) * (2 if encoding == "utf-16" else 1)
        file.write((LOGS / "gcc-13-with-cuda-12.1.log").read_text())


def explain() -> None:
    small = min(
        measure([*PROVISION, "explain", str(LOGS / "pytorch3d-0.7.3-cub.log")], cpu=True)[0] for _ in range(ROUNDS)
    )
    bare = min(measure([sys.executable, "-c", "pass"], cpu=True)[0] for _ in range(ROUNDS))
    print(f"a 7 kB log: {small:.2f} s, {small / bare:.0f}x `python -c pass`\n")
    print("| Log | Size | CPU time | Against a tenth of it | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "build.log")
        for name, (stretch, encoding, size) in generate_log_shapes().items():
            times = []
            for log_size in (size // 10, size):
                write_log(path, stretch, encoding, log_size)
                seconds, memory, output = measure([*PROVISION, "explain", str(path)], cpu=True)
                assert output.startswith("gcc-too-new"), output
                times.append(seconds)
            print(f"| {name} | {size // MB} MB | {times[1]:.1f} s | {times[1] / times[0]:.1f}x | {memory:.0f} MB |")


def measure_doctor(python: str = sys.executable) -> None:
    commands = {
        "collect_env": [python, "-m", "torch.utils.collect_env"],
        "doctor": [*PROVISION, "doctor", "--python", python],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS + 1):
        for name, command in commands.items():
            seconds, _, output = measure(command)
            assert "torch" in output.lower(), output
            times[name].append(seconds)
    # The first round fills the file cache.
    medians = {name: statistics.median(time[1:]) for name, time in times.items()}
    for name, samples in times.items():
        print(f"{name}: median {medians[name]:.2f} s of {', '.join(f'{sample:.2f}' for sample in samples[1:])}")
    print(f"doctor / collect_env: {medians['doctor'] / medians['collect_env']:.2f}")


if __name__ == "__main__":
    {"explain": explain, "doctor": measure_doctor}[sys.argv[1]](*sys.argv[2:])
