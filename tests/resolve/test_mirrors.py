"""Mirrors, proxies, CAs and credentials, each as its own tool's users configure it."""

import base64
import os
import shutil
import ssl
import subprocess
from pathlib import Path
from urllib.parse import quote

import pytest

from provision.api import create, lock, pack
from provision.lock.file import read_lock
from provision.pypi.indexes import Indexes
from provision.utils.cache_paths import get_cache_root
from provision.utils.errors import InputError, ProvisionError, ResourceError
from tests.support import fake_stack
from tests.support.archives import make_conda_package, make_sdist, make_wheel
from tests.support.mirror import Mirror
from tests.support.projects import make_pure_project, read_module_value

USER, PASSWORD = "me@corp", "s3cr/et:p@ss#word"
LOGIN = f"{quote(USER, safe='')}:{quote(PASSWORD, safe='')}@"
SPELLINGS = (PASSWORD, quote(PASSWORD, safe=""), "s3cr", base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()[:24])
TORCH_FROM_ITS_INDEX = fake_stack.CUDA_RECIPE.replace("12.8", "12.6") + 'torch = "2.9"\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("provision.toml").write_text(fake_stack.CUDA_RECIPE)


@pytest.fixture
def other():
    with Mirror() as mirror:
        yield mirror


def write_home_file(name, text):
    (path := Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def add_credentials(url):
    return url.replace("//", f"//{LOGIN}")


def add_to_recipe(text):
    Path("provision.toml").write_text(fake_stack.CUDA_RECIPE + text)


def assert_all_clients_work():
    """rattler and uv resolve and install, and `pack` downloads by itself."""
    assert create(gpus=["9.0"], verify=False).ok
    assert pack(output="out.pack").wheels >= 4


def find_leaks(secrets, *directories):
    files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
    assert len(files) > 100
    contents = {path: bytes(path) + path.read_bytes() for path in files}
    return [path for path, content in contents.items() if any(secret.encode() in content for secret in secrets)]


def test_a_lock_from_one_mirror_installs_through_another_and_its_password_appears_nowhere(
    mirror, other, use_mirror, provision, tmp_path, monkeypatch
):
    Path("provision.toml").write_text(TORCH_FROM_ITS_INDEX + '[extensions]\nplain = "1.0"\n')
    fake_stack.populate_mirror(other)
    for server in (mirror, other):
        server.add_wheels("pypi", make_sdist("plain", "1.0", make_pure_project("plain")))
    assert provision("lock").returncode == 0
    locked, other.login = Path("provision.lock").read_text(), (USER, PASSWORD)
    mirror.requests.clear()
    use_mirror(other)
    monkeypatch.setenv("PROVISION_CACHE_DIR", str(tmp_path / "cache"))

    other.fail(r"cuda-nvcc-tools.*\.conda", 404, times=1)
    runs = [provision("create", "--locked", "--no-verify", "--json")]
    shutil.rmtree(get_cache_root() / "uv", ignore_errors=True)  # the wheels may have arrived before conda failed
    other.fail(r"torch-.*\.whl$", 403)
    runs += [provision("create", "--locked", "--no-verify", "--debug")]
    other.clear_faults()
    runs += [provision("create", "--locked", "--no-verify", "--json"), provision("lock", "--upgrade", "--json")]
    runs += [provision("plan", "--json"), provision("pack", "-o", "env.pack", "--json")]
    runs += [provision("export", "--format", name, "-o", name) for name in ("pylock", "dockerfile")]

    assert [run.returncode for run in runs] == [3, 3, 0, 0, 0, 0, 0, 0], [run.stderr for run in runs]
    assert read_module_value(Path(".provision/env"), "plain") == "1"
    assert other.get_requested_paths("/whl/cu126/files/torch-")
    assert not mirror.requests
    assert Path("provision.lock").read_text() == locked
    assert "127.0.0.1" not in locked
    assert not [secret for secret in SPELLINGS for run in runs if secret in run.stdout + run.stderr]
    assert find_leaks(SPELLINGS, tmp_path) == []


def test_a_conda_token_is_sent_and_appears_nowhere(mirror, use_mirror, tmp_path):
    mirror.token = "tk-0123456789"
    use_mirror(mirror)
    mirror.fail(r"\.conda$", 404, times=1)
    with pytest.raises(ResourceError) as failed:
        create(verify=False)
    assert_all_clients_work()
    assert mirror.token not in failed.value.message
    assert find_leaks([mirror.token], tmp_path, Path(os.environ["PROVISION_CACHE_DIR"])) == []


@pytest.mark.parametrize("location", ["conda", "pypi"])
def test_a_wrong_password_is_network_trouble_that_does_not_show_it(mirror, monkeypatch, location):
    mirror.login = ("me", "right")
    right = mirror.url.replace("//", "//me:right@")
    write_home_file(".condarc", f"channel_alias: {add_credentials(mirror.url) if location == 'conda' else right}/conda")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{add_credentials(mirror.url) if location == 'pypi' else right}/pypi")
    with pytest.raises(ResourceError, match=r"401|authentication") as failed:
        lock()
    assert "credential" in failed.value.hint
    assert "s3cr" not in failed.value.message


def test_netrc_serves_every_client(mirror):
    mirror.login = ("me", "netrc-secret")
    write_home_file(".netrc", "machine 127.0.0.1 login me password netrc-secret\n")
    assert_all_clients_work()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".config/pip/pip.conf", "[global]\nindex-url = {}\n"),
        (".pip/pip.conf", "\ufeff[install]\r\nindex_url={}\r\n"),
        (".config/uv/uv.toml", '[[index]]\nurl = "{}"\ndefault = true\n'),
        (".config/uv/uv.toml", '[pip]\nindex-url = "{}"\n'),
        ("PIP_INDEX_URL", "{}"),
        ("UV_INDEX_URL", "{}"),
    ],
)
def test_pip_and_uv_settings_name_the_mirror_of_pypi(mirror, monkeypatch, name, text):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.delenv("PIP_CONFIG_FILE")
    (monkeypatch.setenv if name.isupper() else write_home_file)(name, text.format(mirror.index_url("pypi")))
    assert Indexes({}).get_url("pypi") == mirror.index_url("pypi")
    assert lock().ok
    assert mirror.get_requested_paths("/pypi/ninja/")


def test_uvs_login_variables_apply_to_a_named_default_index_and_a_recipes_index(mirror, other, monkeypatch):
    write_home_file(".condarc", f"channel_alias: {add_credentials(mirror.url)}/conda")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"proxy={mirror.url}/pypi")
    other.add_wheels("corp", make_wheel("inhouse", "1.0"))
    add_to_recipe(f'[dependencies.indexes.my-corp]\nurl = "{other.index_url("corp")}"\npackages = ["inhouse"]\n')
    mirror.login, other.login = (USER, PASSWORD), ("other", "other-secret")
    for name, server in (("PROXY", mirror), ("MY_CORP", other)):
        monkeypatch.setenv(f"UV_INDEX_{name}_USERNAME", server.login[0])
        monkeypatch.setenv(f"UV_INDEX_{name}_PASSWORD", server.login[1])
    assert_all_clients_work()


def test_an_index_in_uv_toml_gives_the_url_for_its_name(mirror, monkeypatch):
    monkeypatch.delenv("PROVISION_TORCH_INDEX")
    write_home_file(".config/uv/uv.toml", f'[[index]]\nname = "pytorch-cu126"\nurl = "{mirror.url}/whl/cu126"\n')
    assert Indexes({}).get_url("pytorch-cu126") == f"{mirror.url}/whl/cu126"


def test_a_tied_package_never_comes_from_another_index(mirror, other, monkeypatch):
    mirror.add_wheels("pypi", make_wheel("inhouse", "9.0"), make_wheel("tool", "1.0", requires=["inhouse"]))
    other.add_wheels("corp", make_wheel("inhouse", "1.0"), make_wheel("tool", "9.0"), make_wheel("ninja", "99"))
    url, other.login = other.index_url("corp").replace("//", "//me:${CORP}@"), ("me", PASSWORD)
    add_to_recipe(f'[dependencies]\npypi = ["tool"]\nindexes.corp = {{ url = "{url}", packages = ["inhouse"] }}\n')
    with pytest.raises(InputError, match="index `corp` needs the variable `CORP`"):
        lock()
    monkeypatch.setenv("CORP", PASSWORD)
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", other.index_url("corp"))
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", other.index_url("corp"))
    assert_all_clients_work()
    wheels = {
        wheel.name: (wheel.version, wheel.index)
        for wheel in read_lock(Path("provision.lock")).platforms["linux-64"].wheels
    }
    assert (wheels["inhouse"], wheels["tool"], wheels["ninja"][1]) == (("1.0", "corp"), ("1.0", "pypi"), "pypi")
    other.remove_packages("inhouse")
    with pytest.raises(ProvisionError, match="inhouse"):
        lock(upgrade=True)
    assert mirror.get_requested_paths("inhouse") == []


def test_each_private_channel_gets_its_own_credential_and_no_other(mirror, other):
    mirror.add_conda("lab", make_conda_package("viewer", "9.0"))
    for name in ("lab", "open"):
        other.add_conda(name, make_conda_package(f"{name}-tool", "1.0"))
    add_to_recipe('[dependencies]\nconda = ["lab::lab-tool", "open::open-tool"]\n')
    channels = f"  lab: {add_credentials(other.url)}/conda\n  open: {other.url}/conda\n  unused: https://${{UNSET}}@example.org"
    write_home_file(".condarc", f"channel_alias: {mirror.url}/conda\ncustom_channels:\n{channels}\n")
    assert_all_clients_work()
    sent = {(seen.path.split("/")[2], "authorization" in seen.headers) for seen in other.requests}
    assert sent == {("lab", True), ("open", False)}
    assert not any("authorization" in seen.headers for seen in mirror.requests)
    assert not mirror.get_requested_paths("/lab/")


def test_a_login_does_not_follow_a_link_to_another_server(mirror, other, use_mirror):
    mirror.add_wheels("pypi", make_wheel("far", "1.0"), host=other)
    add_to_recipe('[dependencies]\npypi = ["far"]\n')
    mirror.login = (USER, PASSWORD)
    use_mirror(mirror)
    assert_all_clients_work()
    assert other.get_requested_paths("far")
    assert not any("authorization" in seen.headers for seen in other.requests)


@pytest.mark.parametrize("setting", ["variable", "files"])
def test_a_proxy_carries_every_request(mirror, other, use_mirror, monkeypatch, setting):
    use_mirror(other)  # which is empty: only the proxy has the packages
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    if setting == "variable":
        monkeypatch.setenv("http_proxy", mirror.url)
    else:
        write_home_file(".condarc", f"channel_alias: {other.url}/conda\nproxy_servers:\n  http: {mirror.url}\n")
        write_home_file("pip.conf", f"[global]\nproxy = {mirror.url}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(Path.home() / "pip.conf"))
    assert_all_clients_work()
    assert not other.requests
    assert "HTTP_PROXY" not in os.environ


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A private CA in `ca.pem`, and a server certificate from it."""
    directory = tmp_path_factory.mktemp("tls")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    server = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
    for name, extra_arguments in (("ca", "-addext keyUsage=keyCertSign"), ("server", server)):
        command = f"{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {extra_arguments}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


@pytest.mark.parametrize("setting", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "files", "unchecked", "none"])
def test_a_private_ca_is_trusted_only_when_a_setting_names_it(mirror, use_mirror, certificates, monkeypatch, setting):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "server.pem", certificates / "server.key")
    accept = mirror._http.get_request
    mirror._http.get_request = lambda: (
        context.wrap_socket((connection := accept())[0], server_side=True),
        connection[1],
    )
    mirror.url = mirror.url.replace("http:", "https:")
    use_mirror(mirror)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    bundle = str(certificates / "ca.pem")
    if setting == "none":
        with pytest.raises(ResourceError, match=r"(?i)certificate"):
            lock()
        return
    if setting.isupper():
        monkeypatch.setenv(setting, bundle)
    else:
        verify, pip = (
            (bundle, ("PIP_CERT", bundle)) if setting == "files" else (False, ("PIP_TRUSTED_HOST", "127.0.0.1"))
        )
        write_home_file(".condarc", f"channel_alias: {mirror.url}/conda\nssl_verify: {verify}\n")
        monkeypatch.setenv(*pip)
    assert_all_clients_work()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (".condarc", "channel_alias: [http://me:s3cr@127.0.0.1\n", "not valid YAML"),
        (".condarc", "custom_channels: [a]\n", "Expected `object`"),
        (".condarc", "channel_alias: http://me:s3cr/et@127.0.0.1/conda\n", "is not a valid URL"),
        (".condarc", "channel_alias: http://127.0.0.1:1\nssl_verify: /no/such.pem\n", "does not exist"),
        ("pip.conf", "index-url = http://me:s3cr@127.0.0.1\n", "not a valid pip configuration"),
        (".config/uv/uv.toml", 'index = "http://me:s3cr@127.0.0.1"\n', "not a valid uv configuration"),
    ],
)
def test_a_broken_setting_is_reported_and_not_quoted(mirror, monkeypatch, name, text, message):
    write_home_file(name, text)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(Path.home() / "pip.conf"))
    with pytest.raises(InputError, match=message) as refused:
        lock()
    assert "s3cr" not in refused.value.message
