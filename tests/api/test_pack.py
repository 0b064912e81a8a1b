"""Packs: written on one machine, and installed on another with no network and an empty cache."""

import hashlib
import json
import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest

from provision.api import create, create_from_pack, pack
from provision.exporters.pack_file import LOCK, MANIFEST, RECIPE, Pack
from provision.lock.file import read_lock
from provision.recipe.find import find_recipe
from provision.utils.errors import InputError, RefusedError, ResourceError
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_sdist, make_wheel
from tests.support.mirror import Mirror
from tests.support.projects import (
    EventRecorder,
    commit_files,
    make_cuda_project,
    make_pure_project,
    read_module_value,
    write_files,
)

PACK, PREFIX = Path("env.pack"), Path("far/away/env")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_recipe(extra_text="", stack=fake_stack.CUDA_RECIPE):
    return write_files(Path("project"), {"provision.toml": stack + extra_text}) / "provision.toml"


def move_to_another_machine(mirror):
    shutil.rmtree("project")
    shutil.rmtree(os.environ["PROVISION_CACHE_DIR"])
    mirror.requests.clear()


def rewrite_pack(change):
    with zipfile.ZipFile(PACK) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile("changed.pack", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return "changed.pack"


def test_a_pack_with_every_kind_of_extension_installs_from_nothing_else(mirror, tmp_path):
    mirror.add_wheels("pypi", make_sdist("released", "1.0", make_pure_project("released", "VALUE = 1")))
    commit_files(tmp_path / "project/origin", make_pure_project("cloned", "VALUE = 2", requires=["six"]))
    write_files(Path("project/mine"), make_pure_project("mine", "VALUE = 3"))
    sources = 'released = "1.0"\ncloned = { git = "origin" }\nmine = { path = "mine", editable = true }\n'
    packed = pack(make_recipe(f"[extensions]\n{sources}", fake_stack.TORCH_RECIPE), output=PACK, gpus=["8.6"])
    assert (packed.gpus, set(packed.extensions)) == (("8.6",), {"released", "cloned", "mine"})
    assert not Path(".provision").exists()
    move_to_another_machine(mirror)

    created = create_from_pack(PACK, prefix=PREFIX, verify=False, listener=(events := EventRecorder()))
    assert (created.ok, created.gpus, created.stack.torch) == (True, ("8.6",), "2.9.1")
    assert [read_module_value(PREFIX, name) for name in ("released", "cloned", "mine")] == ["1", "2", "3"]
    assert (events.pop_built_names(), mirror.requests) == ([], [])
    assert not create_from_pack(PACK, prefix=PREFIX, verify=False).changed
    assert not create(prefix=PREFIX, verify=False).changed
    with pytest.raises(RefusedError, match=r"built for GPU 8\.6, not 9\.0"):
        create_from_pack(PACK, prefix=PREFIX, gpus=["9.0"], verify=False)


def test_a_later_pack_of_the_same_recipe_replaces_the_extension(mirror):
    path = make_recipe('[extensions]\nmine = { path = "mine" }\n')
    for value in ("1", "2"):
        write_files(Path("project/mine"), make_pure_project("mine", f"VALUE = {value}"))
        pack(path, output=PACK)
        create_from_pack(PACK, prefix=PREFIX, verify=False)
        assert read_module_value(PREFIX, "mine") == value


def test_the_same_inputs_give_the_same_bytes_with_nothing_downloaded_twice(mirror):
    pack(make_recipe("# a comment with a secret\n"), output=PACK)
    first = PACK.read_bytes()
    mirror.requests.clear()
    Path(f".{PACK}.0123abcd.tmp").write_text("left by a killed run")
    pack("project", output=PACK)
    assert (PACK.read_bytes() == first, mirror.requests, b"secret" in first) == (True, [], False)
    assert sorted(os.listdir()) == [PACK.name, "project"]


def test_a_pack_for_another_platform_is_written_here_and_refused_here(mirror):
    packed = pack(make_recipe('[target]\nplatforms = ["linux-64", "win-64"]\n'), output=PACK, platform="win-64")
    assert packed.platform == "win-64"
    assert mirror.get_requested_paths(r"/win-64/python-")
    with pytest.raises(RefusedError, match="is for win-64, and this machine is linux-64"):
        create_from_pack(PACK, prefix=PREFIX)


def test_a_file_that_is_no_pack_is_neither_overwritten_nor_installed(mirror):
    PACK.write_text("my only copy")
    with pytest.raises(InputError, match="did not write it"):
        pack(make_recipe(), output=PACK)
    with pytest.raises(InputError, match="is not a pack"):
        create_from_pack(PACK)
    assert PACK.read_text() == "my only copy"


@pytest.mark.parametrize("file", [r"python-.*\.conda", r"ninja-.*\.whl$"])
def test_a_download_is_tried_again_when_cut_and_refused_when_wrong(mirror, monkeypatch, file):
    monkeypatch.setenv("PROVISION_STALL_SECONDS", "1")
    mirror.fail(file, "stall-body", times=1)
    mirror.fail(file, "wrong-bytes", times=1)
    with pytest.raises(ResourceError, match="has the sha256"):
        pack(make_recipe(), output=PACK)
    assert not PACK.exists()
    assert pack("project", output=PACK).ok


def test_a_damaged_pack_is_refused_before_anything_is_installed(mirror):
    pack(make_recipe(), output=PACK)
    pack_bytes = PACK.read_bytes()
    with zipfile.ZipFile(PACK) as archive:
        ninja = next(name for name in archive.namelist() if "ninja" in name)
        contents = [pack_bytes.index(archive.read(name)) + 20 for name in (MANIFEST, RECIPE, LOCK, ninja)]
    cases = [pack_bytes[:size] for size in (200, len(pack_bytes) // 2, len(pack_bytes) - 1)]
    cases += [pack_bytes[:offset] + bytes([pack_bytes[offset] ^ 1]) + pack_bytes[offset + 1 :] for offset in contents]
    for damaged in cases:
        Path("damaged.pack").write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            create_from_pack("damaged.pack", prefix=PREFIX)
    for change, message in (
        (lambda members: members.pop(ninja), "lacks `packages/ninja"),
        (lambda members: members.update({ninja: make_wheel("ninja", "1.13.2", {"x.py": ""}).data}), "has the sha256"),
        (lambda members: members.update({"packages/more.whl": b""}), "nothing in it lists"),
        (lambda members: members.update({RECIPE: b""}), "its lock is not that of its recipe"),
        (lambda members: members.update({MANIFEST: b'{"format": 2}'}), "newer than this `provision` reads"),
    ):
        with pytest.raises(InputError, match=message):
            create_from_pack(rewrite_pack(change), prefix=PREFIX)
    assert not PREFIX.parent.exists()


def test_damage_to_the_zips_own_records_is_refused_or_harmless(mirror, tmp_path):
    pack(make_recipe(), output=PACK)
    pack_bytes, generator = PACK.read_bytes(), random.Random(0)
    (directory := tmp_path / "unpacked").mkdir()
    right = {name: path.read_bytes() for name, path in Pack(PACK).unpack(directory, EventRecorder()).items()}
    for offset in generator.sample(range(pack_bytes.rindex(b"PK\1\2") - 200, len(pack_bytes)), 120):
        PACK.write_bytes(
            pack_bytes[:offset] + bytes([pack_bytes[offset] ^ 1 << generator.randrange(8)]) + pack_bytes[offset + 1 :]
        )
        try:
            assert {
                name: path.read_bytes() for name, path in Pack(PACK).unpack(directory, EventRecorder()).items()
            } == right
        except InputError as error:
            assert PACK.name in error.message


def test_a_path_that_leaves_the_prefix_is_refused_before_anything_is_installed(mirror, tmp_path):
    pack(make_recipe(), output=PACK)

    def make_replacement(name, data):
        def change(members):
            member = next(member for member in members if member.startswith(f"packages/{name}-"))
            old, new = (hashlib.sha256(content).hexdigest().encode() for content in (members[member], data))
            members.update({member: data, LOCK: members[LOCK].replace(old, new)})

        return change

    def move_site_packages(members):
        members[LOCK] = members[LOCK].replace(b'file = "python-', b'site_packages = "../outside"\nfile = "python-')

    for change in (
        *(lambda members, name=name: members.update({name: b""}) for name in ("../outside", f"{tmp_path}/outside")),
        make_replacement("ninja", make_wheel("ninja", "1.13.2", {"../../../../outside": ""}).data),
        make_replacement(
            "cuda-version", make_conda_package("cuda-version", "12.8", {"../outside": ""}, subdir="noarch").data
        ),
        move_site_packages,
    ):
        with pytest.raises(InputError, match="outside`, which leaves the prefix"):
            create_from_pack(rewrite_pack(change), prefix=PREFIX)
    assert not PREFIX.parent.exists()
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.real
def test_a_real_pack_with_a_cuda_extension_installs_and_verifies_with_no_network(provision, real_variables, tmp_path):
    builtin = find_recipe("cuda-12.8")
    write_files(Path("project/tiny"), make_cuda_project())
    make_recipe('[extensions]\ntiny = { path = "tiny" }\n', builtin.path.read_text())
    shutil.copyfile(builtin.lock_path, "project/provision.lock")  # so that it has the packages of the other tests
    packed = provision("pack", "project", "--gpu", "9.0", "-o", PACK, env=real_variables)
    assert packed.returncode == 0, packed.stderr
    assert read_lock(Path("project/provision.lock")).extensions
    shutil.rmtree("project")

    with Mirror() as nothing:
        variables = nothing.get_variables(tmp_path / "user") | dict.fromkeys(("http_proxy", "https_proxy"), nothing.url)
        created = provision("create", "--from-pack", PACK, "--prefix", PREFIX, "--json", env=variables)
    assert (created.returncode, nothing.requests) == (0, []), created.stderr
    details = {check["name"]: check["detail"] for check in json.loads(created.stdout)["checks"]}
    assert "sm_90" in details["extension tiny"]
    assert "Building" not in created.stderr
    assert sum("compiled" in detail or "right on GPU" in detail for detail in details.values()) >= 4
    assert read_module_value(PREFIX, "tiny") == "1"
    shutil.rmtree(tmp_path)
