"""`PROVISION_SHARED_CACHE`, with a directory and with a real S3 server."""

import socket
import subprocess
import time
from pathlib import Path

import pytest
import requests

from provision import api
from tests.support.environments import Project
from tests.support.fake_stack import CUDA_RECIPE
from tests.support.projects import make_pure_project, read_module_value, write_files
from tests.support.real_packages import install_conda_specs

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def s3_endpoint(tmp_path_factory, real_variables):
    directory = tmp_path_factory.mktemp("s3")
    install_conda_specs(directory / "env", ["seaweedfs"], real_variables)
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: find_free_port() for name in names}
    options = [
        f"-dir={directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-master.volumeSizeLimitMB=16",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    argv = [directory / "env/bin/weed", "server", *options, *(f"-{name}={port}" for name, port in ports.items())]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(argv, cwd=directory, stdout=log, stderr=log, env=CREDENTIALS) as server,
    ):
        try:
            endpoint, deadline = f"http://127.0.0.1:{ports['s3.port']}", time.monotonic() + 90
            while not create_bucket(f"http://127.0.0.1:{ports['filer.port']}/buckets/wheels/", endpoint):
                assert time.monotonic() < deadline, (directory / "log").read_text()[-2000:]
                time.sleep(0.5)
            yield endpoint
        finally:
            server.kill()


def create_bucket(filer_url, endpoint):
    """A bucket is a directory of the filer. The S3 endpoint starts after it."""
    try:
        return requests.get(f"{endpoint}/status", timeout=10).ok and requests.post(filer_url, timeout=10).ok
    except requests.RequestException:
        return False


@pytest.fixture
def create_as(mirror, tmp_path, monkeypatch):
    """Return a function that creates the same project for a user with their own checkout and cache."""

    def create(user):
        hook = f"open({str(tmp_path / 'builds')!r}, 'a').write('.')"
        write_files(tmp_path / user / "mine", make_pure_project("mine", "VALUE = 7", hook=hook))
        monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / user / "cache"))
        project = Project(tmp_path / user)
        project.write(CUDA_RECIPE + '[extensions]\nmine = { path = "mine" }\n')
        project.create()
        assert read_module_value(project.prefix, "mine") == "7"
        return project

    return create


def check_sharing(create_as, tmp_path):
    first = create_as("first")
    assert api.push_cache(prefix=first.prefix) == {"mine": "uploaded"}
    assert api.push_cache(prefix=first.prefix) == {"mine": "already there"}
    create_as("second")
    assert (tmp_path / "builds").read_text() == "."


def test_a_directory_serves_another_user_and_damage_costs_a_build(create_as, tmp_path, monkeypatch):
    monkeypatch.setenv("PROVISION_SHARED_CACHE", str(tmp_path / "shared"))
    check_sharing(create_as, tmp_path)
    (wheel,) = Path(tmp_path, "shared").rglob("*.whl")
    wheel.write_bytes(wheel.read_bytes() + b"x")
    notices = [getattr(event, "text", "") for event in create_as("third").events]
    assert "not using the shared cache: its wheel of mine is damaged" in notices
    assert (tmp_path / "builds").read_text() == ".."


def test_an_unreachable_cache_costs_a_notice(create_as, monkeypatch):
    monkeypatch.setenv("PROVISION_SHARED_CACHE", f"https://127.0.0.1:{find_free_port()}/cache")
    assert any("not using the shared cache" in getattr(event, "text", "") for event in create_as("first").events)


@pytest.mark.real
def test_an_s3_bucket_serves_another_user(s3_endpoint, create_as, tmp_path, monkeypatch):
    variables = {"AWS_ENDPOINT_URL": s3_endpoint, "AWS_ALLOW_HTTP": "true", **CREDENTIALS}
    for name, value in (variables | {"PROVISION_SHARED_CACHE": "s3://wheels/team"}).items():
        monkeypatch.setenv(name, value)
    check_sharing(create_as, tmp_path)
