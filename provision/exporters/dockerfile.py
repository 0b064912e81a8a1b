"""A Dockerfile that holds the recipe and its lock, and runs `provision create` on them."""

import json
import os
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import PurePosixPath
from urllib.parse import unquote

from packaging.direct_url import DirectUrl
from packaging.requirements import Requirement

from provision.exporters.context import ExportContext
from provision.exporters.portable_recipe import render_portable_files
from provision.recipe.credentials import strip_credentials
from provision.recipe.model import PlatformSpec
from provision.utils.errors import InputError, RefusedError
from provision.utils.files import compute_digest
from provision.utils.platforms import is_windows
from provision.utils.redact import is_secret_variable

_PREFIX = "/opt/env"
_SECRETS = {"netrc": "/root/.netrc", "condarc": "/root/.condarc", "pip": "/etc/pip.conf"}
_NO_PROVISION = "give --build-arg PROVISION= the git URL of provision, or the path of its wheel in the context"


def render_dockerfile(context: ExportContext) -> tuple[str, list[str]]:
    """Return the text and the omissions."""
    (platform,) = context.platforms
    if is_windows(platform):
        raise RefusedError("a Dockerfile cannot be exported for Windows", "choose a Linux one with `--platform`")
    platform_spec, source = context.recipe.get_platform_spec(platform), _get_provision_requirement()
    gpus = context.gpus or platform_spec.gpus or context.lock.assumed.gpus
    secrets = [f"--mount=type=secret,id={name},target={path}" for name, path in _SECRETS.items()]
    needs_git = "git+" in (source or "git+") or platform_spec.extensions
    apt = "RUN apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*"
    recipe_text, locked_text = render_portable_files(context.recipe, context.lock)
    variables = (variable for extension in platform_spec.extensions for variable in extension.env.items())
    secret_names = sorted({name for name, value in variables if is_secret_variable(name, value)})
    secret_mounts = [f"--mount=type=secret,id={name},required=true" for name in secret_names]
    lines = [
        "ARG BASE=python:3.12-slim",
        "FROM ${BASE}",
        *([apt] if needs_git else []),
        f"ARG PROVISION={source}" if source else "ARG PROVISION",
        _format_run_instruction(
            ["--mount=type=bind,target=/context", *secrets],
            "cd /context && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir \\\n"
            f'    "${{PROVISION:?{_NO_PROVISION}}}"',
        ),
        "WORKDIR /project",
        *_format_copy_instructions(platform_spec, context),
        _format_embedded_file("provision.toml", recipe_text),
        _format_embedded_file("provision.lock", locked_text),
        "ARG PROVISION_TORCH_INDEX",
        _format_run_instruction(
            ["--mount=type=cache,target=/var/cache/provision", *secrets, *secret_mounts],
            "".join(f'{name}="$(cat /run/secrets/{name})" ' for name in secret_names)
            + f"PROVISION_CACHE_DIR=/var/cache/provision provision create --locked --prefix {_PREFIX}"
            + "".join(f" --gpu {gpu}" for gpu in gpus),
        ),
        "ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility",
        f"ENTRYPOINT {json.dumps(['provision', 'run', '--prefix', _PREFIX, '--'])}",
        'CMD ["bash"]',
    ]
    missing = [f"mirrors and credentials: pass them as the build secrets {', '.join(_SECRETS)}"]
    missing += [f"the value of `{name}`: pass `--secret id={name},env={name}`" for name in secret_names]
    if not source:
        missing.append(f"provision itself: {_NO_PROVISION}")
    if any(extension.path for extension in platform_spec.extensions):
        missing.append("the path extensions' sources: build with the recipe's directory as the context")
    return "\n".join([*lines, ""]), missing


def _get_provision_requirement() -> str | None:
    """The pip requirement for the running provision, unless it was installed from a local file."""
    try:
        distribution = metadata.distribution("cuda-provision")
    except metadata.PackageNotFoundError:
        return None
    if not (text := distribution.read_text("direct_url.json")):
        return f"{distribution.name}=={distribution.version}"
    origin = DirectUrl.from_dict(json.loads(text))
    if origin.vcs_info and re.fullmatch(r"https://[\w./~:%-]+", url := strip_credentials(origin.url)):
        return f"git+{url}@{origin.vcs_info.commit_id}"
    return None


def _format_copy_instructions(platform_spec: PlatformSpec, context: ExportContext) -> Iterator[str]:
    sources = [(item.name, path) for item in platform_spec.extensions for path in (item.path, *item.patches) if path]
    sources += [
        (item.name, unquote(item.url))
        for item in map(Requirement, platform_spec.pypi)
        if item.url and "://" not in item.url
    ]
    sources += [("find-links", location) for location in platform_spec.find_links if "://" not in location]
    for name, source in sources:
        path = PurePosixPath(os.path.normpath(source).replace("\\", "/"))
        # Docker expands variables and patterns even in the quoted form of COPY.
        if path.is_absolute() or ".." in path.parts or re.search(r"""^~|[$*?\["'\x00-\x1f]""", str(path)):
            hint = f"give it a plain path under the directory of `{context.recipe.path}`, or its `git` URL"
            raise InputError(f"Docker cannot copy `{name}` from `{source}`", hint)
        yield f"COPY {json.dumps([str(path), f'/project/{path}'], ensure_ascii=False)}"


def _format_embedded_file(name: str, text: str) -> str:
    """A quoted heredoc disables expansion, and no text contains its own digest, which is the delimiter."""
    end = f"END_{compute_digest(text)[:16]}"
    return f'COPY <<"{end}" /project/{name}\n{text.rstrip()}\n{end}'


def _format_run_instruction(mounts: list[str], command: str) -> str:
    return " \\\n    ".join([f"RUN {mounts[0]}", *mounts[1:], command])
