"""Writes the golden files: `python -m tests.golden.generate PYTHON`, where PYTHON has the release installed."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.golden.workspace import COMMANDS, GOLDEN_DIRECTORY, PYTHON_VERSION, Workspace
from tests.support import fake_stack
from tests.support.archives import Link, make_conda_package, make_sdist, make_wheel
from tests.support.mirror import Mirror
from tests.support.projects import commit_files, make_pure_project, write_files

# The stand-in Python package embeds its interpreter's path. This one looks for a link in a parent directory.
PYTHON_LAUNCHER = """\
#!/bin/bash
directory=$0
[[ $directory == /* ]] || directory=$PWD/$0
until [[ -z $directory || -e $directory/golden-python ]]; do directory=${directory%/*}; done
exec -a "$0" "$directory/golden-python" "$@"
"""


def populate_mirror(mirror):
    for platform in ("linux-64", "win-64"):
        mirror.add_conda(
            "conda-forge",
            *fake_stack.make_system_packages(platform),
            *fake_stack.make_toolkit_packages("12.8.93", platform),
        )
    files = {
        "pyvenv.cfg": "include-system-site-packages = false\n",
        f"bin/python{PYTHON_VERSION}": PYTHON_LAUNCHER,
        "bin/python": Link(f"python{PYTHON_VERSION}"),
        "bin/python3": Link(f"python{PYTHON_VERSION}"),
        f"lib/python{PYTHON_VERSION}/site-packages/README.txt": "",
    }
    mirror.add_conda("conda-forge", make_conda_package("python", f"{PYTHON_VERSION}.0", files, build="0_cpython"))
    mirror.add_conda("extra", make_conda_package("tool", "1.0", subdir="noarch"))
    mirror.add_wheels("pypi", *fake_stack.make_pure_wheels(), *fake_stack.make_cuda_wheels("12.8"))
    mirror.add_wheels("pypi", make_sdist("released", "1.0", make_pure_project("released", "VALUE = 1")))
    mirror.add_wheels("corp", make_wheel("inhouse", "1.0"))
    for platform_tag in ("manylinux_2_28_x86_64", "win_amd64"):
        wheels = fake_stack.make_torch_family("2.9.1+cu128", "12.8", f"cp311-cp311-{platform_tag}")
        mirror.add_wheels("pytorch-cu128", *wheels, uploaded=None)
    mirror.add_wheels("pypi", *fake_stack.make_torch_family("2.9.1", "12.8", "cp311-cp311-manylinux_2_28_x86_64"))


def write_inputs(directory):
    project = directory / "project"
    cloned = make_pure_project("cloned", "VALUE = 2", requires=["six"])
    commit_files(project / "origin", {f"ops/{name}": text for name, text in cloned.items()}, tag="v1")
    shutil.rmtree(project / "origin/.git/hooks")
    write_files(project / "local", make_pure_project("local", "VALUE = 3"))
    files = {
        "conflict.toml": '[stack]\npython = "3.11"\ncuda = "12.8"\ncompiler = "gcc 15"\n',
        "build.log": "nvcc fatal   : Unsupported gpu architecture 'compute_120'\n",
        "imported/requirements.txt": "torch==2.9.1\nsix\nnvidia-cublas-cu12\n",
    }
    write_files(project, files)
    with Mirror() as mirror:
        populate_mirror(mirror)
        paths = [*mirror.files, *mirror._links]
        for channel in ("conda-forge", "extra"):
            paths += [f"/conda/{channel}/{subdir}/repodata.json" for subdir in ("linux-64", "win-64", "noarch")]
        responses = {path: mirror.find(path)[1] for path in paths}
    with tarfile.open(GOLDEN_DIRECTORY / "inputs.tar.xz", "w:xz") as archive:
        archive.add(project, "project", filter=remove_owner)
        for path, body in responses.items():
            add_member(archive, tarfile.TarInfo(f"mirror{path}{'index.html' * path.endswith('/')}"), body)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def add_member(archive, member, content):
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def save_environment(workspace):
    manifest = {}
    shutil.rmtree(GOLDEN_DIRECTORY / "provision-meta", ignore_errors=True)
    with tarfile.open(GOLDEN_DIRECTORY / "environment.tar.xz", "w:xz") as archive:
        for path in sorted(workspace.prefix.rglob("*")):
            name = str(path.relative_to(workspace.prefix))
            if "__pycache__" in name:
                continue
            member = remove_owner(archive.gettarinfo(path, name))
            if member.issym() or member.isdir():
                member.linkname = os.fsdecode(workspace.insert_placeholders(os.fsencode(member.linkname)))
                archive.addfile(member)
                continue
            content = path.read_bytes()
            manifest[name] = {"sha256": hashlib.sha256(content).hexdigest(), "mtime_ns": path.stat().st_mtime_ns}
            if name.startswith("provision-meta/"):
                (GOLDEN_DIRECTORY / name).parent.mkdir(parents=True, exist_ok=True)
                (GOLDEN_DIRECTORY / name).write_bytes(workspace.insert_placeholders(content))
            else:
                add_member(archive, member, workspace.insert_placeholders(content))
    write_json("environment-manifest.json", manifest)


def mask_machine_details(value, key=None):
    if isinstance(value, dict):
        return {name: mask_machine_details(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [mask_machine_details(item) for item in value]
    return "{MACHINE}" if isinstance(value, str) and key not in ("name", "status") else value


def write_json(name, value):
    (GOLDEN_DIRECTORY / name).write_text(json.dumps(value, indent=1) + "\n")


def generate_golden_files(python, directory):
    write_inputs(directory / "inputs")
    with Mirror() as mirror:
        workspace = Workspace(directory, mirror, python)
        for name in COMMANDS:
            result = workspace.run_json_command(name)
            write_json(f"json/{name}.json", mask_machine_details(result) if name == "doctor" else result)
            if name == "create":
                save_environment(workspace)
        for name in ("provision.lock", "every-key.lock", "provision.pack"):
            shutil.copyfile(workspace.project / name, GOLDEN_DIRECTORY / name)
    write_json("api.json", json.loads(subprocess.check_output([python, "-P", GOLDEN_DIRECTORY / "describe_api.py"])))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        generate_golden_files(sys.argv[1], Path(temp_directory))
