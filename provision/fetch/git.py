"""Git repositories: pinning a revision, checking it out, and listing a working tree's files."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from provision.utils import process
from provision.utils.cache_paths import get_cache_path
from provision.utils.errors import InputError, ProvisionError, ResourceError
from provision.utils.events import Listener, report_step
from provision.utils.files import acquire_file_lock, compute_digest, remove_tree
from provision.utils.redact import redact_secrets

# These would point every command at the repository of a hook that called us.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_STALL_VARIABLES = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "60"}
_NOT_FOUND_ERROR = r"not found|does not exist|does not appear to be a git|not our ref|did not contain|unadvertised"


def resolve_revision(url: str, revision: str | None, listener: Listener, *, offline: bool = False) -> str:
    """The commit that `revision` currently refers to; the default branch if it is None."""
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    requested_revision = revision or "HEAD"
    if offline and not _is_local(url):
        raise ResourceError(
            f"cannot look up `{requested_revision}` in `{redact_secrets(url)}`", "run once without `--offline`"
        )
    listed = _run_remote_command(url, ["ls-remote", "--", url, requested_revision, f"{requested_revision}^{{}}"])
    commits = {name: commit for commit, name in map(str.split, listed.splitlines())}
    for name in (
        f"refs/tags/{requested_revision}^{{}}",
        f"refs/tags/{requested_revision}",
        f"refs/heads/{requested_revision}",
        requested_revision,
    ):
        if name in commits:
            return commits[name]
    if re.fullmatch(r"[0-9a-fA-F]{4,40}", requested_revision):  # only the history can complete a short commit
        directory = _get_git_cache_directory() / compute_digest(redact_secrets(url))[:24]
        with acquire_file_lock(directory.with_suffix(".lock"), f"`{redact_secrets(url)}`", listener):
            _run_git(["init", "--quiet", "--bare", str(directory)])
            _fetch_history(url, directory)
            parsed_revision = _run_git(
                ["rev-parse", "--verify", "--quiet", f"{requested_revision}^{{commit}}"], directory
            )
            remove_tree(directory)
        if parsed_revision.ok:
            return parsed_revision.stdout.strip()
    raise _make_revision_error(url, requested_revision)


def checkout_commit(url: str, commit: str, listener: Listener, *, offline: bool = False) -> Path:
    """A cached working tree of `commit`, with its submodules. It is for reading only."""
    directory = _get_git_cache_directory() / commit
    with acquire_file_lock(directory.with_suffix(".lock"), f"`{redact_secrets(url)}`", listener):
        done = directory / ".git" / "provision-complete"
        if done.exists() and _is_clean(directory):
            os.utime(directory)  # for `cache prune`
            return directory
        if offline and not _is_local(url):
            raise ResourceError(
                f"`{redact_secrets(url)}` at {commit[:12]} is not in the cache", "run once without `--offline`"
            )
        remove_tree(directory, ignore_errors=True)
        with report_step(listener, f"Fetching {redact_secrets(url)}"):
            _clone_commit(url, commit, directory)
        done.touch()
    return directory


def find_repository_root(directory: Path) -> Path | None:
    """The root of the working tree that `directory` is a tracked part of, if any."""
    if (directory / ".git").exists():
        return directory if _run_git(["rev-parse"], directory).ok else None
    if not _run_git(["ls-files", "--", "setup.py", "pyproject.toml"], directory).stdout:
        return None
    return Path(_run_git(["rev-parse", "--show-toplevel"], directory).stdout.rstrip("\n"))


def list_working_files(root: Path, even_if_ignored: Sequence[str]) -> list[str]:
    """Files that git tracks or would, and ignored ones that match a pattern. A nested repository is one entry."""
    listed_files = _run_git(["ls-files", "-z", "--cached", "--others", "--exclude-standard"], root)
    ignored = _run_git(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--", *even_if_ignored], root)
    if not listed_files.ok:
        raise InputError(
            f"git cannot read `{root}`: {_extract_git_error(listed_files)}", "check that `git status` works there"
        )
    return sorted({name.rstrip("/") for name in (listed_files.stdout + ignored.stdout).split("\0") if name})


def list_ignored_paths(root: Path) -> list[str]:
    """The ignored files of the working tree at `root`. A directory that is ignored as a whole is one entry."""
    result = _run_git(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"], root)
    return [name.rstrip("/") for name in result.stdout.split("\0") if name]


def describe_head(root: Path) -> str:
    """Describe HEAD as the tools that derive a version from git see it."""
    return _run_git(["describe", "--tags", "--always", "--long", "--abbrev=40"], root).stdout.strip()


def get_commit_date(directory: Path) -> str | None:
    """The date of HEAD as `YYYY-MM-DD`, or None unless `directory` is a tracked part of a repository."""
    if not find_repository_root(directory):
        return None
    return _run_git(["log", "-1", "--no-show-signature", "--format=%cs"], directory).stdout.strip() or None


def apply_patch(patch: bytes, directory: Path, patch_path: Path) -> list[str]:
    """Apply `patch` below `directory`, whatever repository surrounds it. Return the names of the changed files."""
    with tempfile.TemporaryDirectory() as temp_directory:
        (file := Path(temp_directory, "patch")).write_bytes(patch)
        # A git directory that does not exist makes `apply` work on plain files.
        options = ["--apply", "--numstat", "-z", "--ignore-whitespace", "--whitespace=nowarn"]
        result = _run_git([f"--git-dir={temp_directory}/none", "apply", *options, str(file)], directory)
    if not result.ok:
        hint = "write it with `git diff` in the root of the source, at the locked version"
        raise InputError(f"`{patch_path}` does not apply: {result.output.strip()[:400]}", hint)
    return [entry.rpartition("\t")[2] for entry in result.stdout.split("\0") if entry.rpartition("\t")[2]]


def share_history(root: Path, copy: Path, git_directory: Path) -> None:
    """Let git commands in `copy` see the history of `root`, without any way to change it."""
    remove_tree(git_directory, ignore_errors=True)
    temp_directory = git_directory.with_name("clone")
    remove_tree(temp_directory, ignore_errors=True)
    clone = ["clone", "--quiet", "--shared", "--no-checkout", f"--separate-git-dir={git_directory}", "--"]
    if _run_git([*clone, str(root), str(temp_directory)]).ok:
        os.replace(temp_directory / ".git", copy / ".git")
        _run_git(["read-tree", "HEAD"], copy)


def find_empty_submodules(root: Path) -> list[str]:
    """Submodules that `.gitmodules` lists but that were never checked out."""
    if not (listing := root / ".gitmodules").is_file():
        return []
    paths = re.findall(r"^\s*path\s*=\s*(.+?)\s*$", listing.read_text(errors="replace"), re.MULTILINE)
    return [path for path in paths if not any((root / path).glob("*"))]


def _clone_commit(url: str, commit: str, directory: Path) -> None:
    _run_git(["init", "--quiet", str(directory)])
    if not _run_git(["fetch", "--quiet", "--depth=1", "--", url, commit], directory).ok or _needs_tags(
        directory, commit
    ):
        _fetch_history(url, directory)
    if not _run_git(["-c", "core.autocrlf=false", "checkout", "--quiet", "--detach", commit], directory).ok:
        raise _make_revision_error(url, commit)
    # Relative submodule URLs start from the remote's. It is not stored, since it may hold a credential.
    update = ["-c", f"remote.origin.url={url}", "submodule", "update", "--quiet", "--init", "--recursive"]
    if _is_local(url):  # a local repository may have local submodules
        update = ["-c", "protocol.file.allow=always", *update]
    if not _run_git([*update, "--depth=1"], directory).ok and not (result := _run_git(update, directory)).ok:
        named = re.search(r"submodule path '([^']+)'", result.output)
        path = Path(named[1]).as_posix().removeprefix(f"{directory.as_posix()}/") if named else "?"
        raise _make_fetch_error(f"submodule `{path}` of `{redact_secrets(url)}`", result)
    for metadata_file in (directory / ".git").rglob("*"):  # git records submodule URLs here
        if metadata_file.is_file() and (
            metadata_file.name in ("config", "FETCH_HEAD") or "logs" in metadata_file.relative_to(directory).parts
        ):
            metadata_file.write_bytes(os.fsencode(redact_secrets(os.fsdecode(metadata_file.read_bytes()))))


def _is_local(url: str) -> bool:
    return url.startswith("file:") or os.path.isdir(url)


def _needs_tags(directory: Path, commit: str) -> bool:
    """Whether the project takes its version from the history."""
    tools = "setuptools[-_]scm|versioneer|hatch-vcs|git.{1,4}describe"
    return _run_git(["grep", "--quiet", "-E", tools, commit, "--", "*setup.py", "*pyproject.toml"], directory).ok


def _fetch_history(url: str, directory: Path) -> None:
    deepen = ["--unshallow"] if (directory / ".git" / "shallow").exists() else []
    _run_remote_command(
        url, ["fetch", "--quiet", "--tags", *deepen, "--", url, "+refs/heads/*:refs/remotes/all/*"], directory
    )


def _is_clean(directory: Path) -> bool:
    status = _run_git(["-c", "core.autocrlf=false", "status", "--porcelain", "--ignored"], directory)
    return status.ok and not status.stdout


def _get_git_cache_directory() -> Path:
    (directory := get_cache_path("git")).mkdir(parents=True, exist_ok=True)
    return directory


def _run_remote_command(url: str, arguments: Sequence[str], directory: Path | None = None) -> str:
    if not (result := _run_git(arguments, directory)).ok:
        raise _make_fetch_error(f"`{redact_secrets(url)}`", result)
    return result.stdout


def _make_fetch_error(action: str, result: process.ProcessResult) -> ProvisionError:
    if result.status == 127:
        return ResourceError(f"{action} needs git, which is not installed", "install git")
    if re.search(_NOT_FOUND_ERROR, result.output):
        return InputError(
            f"{action} does not exist: {_extract_git_error(result)}", "check the URL, and your access to it"
        )
    return ResourceError(
        f"cannot fetch {action}: {_extract_git_error(result)}", "check the network and your git credentials"
    )


def _make_revision_error(url: str, revision: str) -> InputError:
    return InputError(f"`{redact_secrets(url)}` has no revision `{revision}`", "set `rev` to a branch, tag or commit")


def _extract_git_error(result: process.ProcessResult) -> str:
    lines = result.output.strip().splitlines() or ["git gave no reason"]
    return next((line for line in lines if line.startswith("fatal: ")), lines[-1]).removeprefix("fatal: ")


def _run_git(arguments: Sequence[str], directory: Path | None = None) -> process.ProcessResult:
    inherited = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    quiet = {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
    return process.run_process(
        ["git", *arguments], env=_STALL_VARIABLES | inherited | quiet, cwd=directory, separate_stdout=True
    )
