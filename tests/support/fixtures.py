"""Fixtures that put a loopback mirror in place of the network."""

import os

import pytest

from tests.support import fake_stack
from tests.support.mirror import Mirror


@pytest.fixture
def use_mirror(tmp_path_factory, monkeypatch):
    """A function that leads this process and its children to a mirror. Call it again after setting a login."""
    directory = tmp_path_factory.mktemp("user")

    def use(mirror):
        variables = mirror.get_variables(directory)
        for name in os.environ.keys() - variables.keys():
            monkeypatch.delenv(name)
        for name, value in variables.items() - os.environ.items():
            monkeypatch.setenv(name, value)

    return use


@pytest.fixture
def empty_mirror(use_mirror):
    with Mirror() as mirror:
        use_mirror(mirror)
        yield mirror


@pytest.fixture
def mirror(empty_mirror):
    """Holds the fake stack. The test has a home and a cache of its own."""
    fake_stack.populate_mirror(empty_mirror)
    return empty_mirror
