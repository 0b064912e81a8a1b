"""Recognizes compiler command lines and adapts them to the stack."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..compiler.split_points import can_split

SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|C|cu)")
_OUTPUT_OPTIONS = ("-o", "-MF", "--dependency-output")
_OUTPUT_SWITCHES = ("-MD", "-MMD", "--generate-dependencies-with-compile")
_ARCHITECTURE = re.compile(r"(-gencode|--generate-code)(=.*)?|(-arch|--gpu-architecture|-code|--gpu-code)(=.*)?")
_STANDARD = re.compile(r"([-/]-?std[=:](?:c|gnu)\+\+)(\d\d)")


class Command(NamedTuple):
    """A compiler invocation, without the arguments that name its outputs."""

    directory: str
    argv: tuple[str, ...]

    @property
    def is_nvcc(self) -> bool:
        return any(os.path.basename(argument) == "nvcc" for argument in self.argv[:2])

    @property
    def source(self) -> str:
        return os.path.join(
            self.directory, next(argument for argument in reversed(self.argv) if SOURCE.fullmatch(argument))
        )


def is_single_file_compile(argv: Sequence[str]) -> bool:
    sources = [argument for argument in argv[1:] if SOURCE.fullmatch(argument)]
    return len(sources) == 1 and "-o" in argv[:-1] and ("-c" in argv or "-dc" in argv)


def is_library_link(argv: Sequence[str]) -> bool:
    return "-shared" in argv and "-o" in argv[:-1]


def is_confined_to_prefix(prefix: str, argument: str) -> bool:
    """Whether a link argument makes the linker read and write nothing outside `prefix`."""
    inside = rf"{re.escape(prefix)}/(?!provision-meta|.*\.\.)[^,]*"  # the project may be copied into the first
    linker = rf"-Xlinker|(-Wl,)?(-rpath[,=][^,]*|-rpath-link[,=]{inside}|-O\d|-z,\w+|--[a-z-]+|--exclude-libs=[\w+.]+)"
    return bool(
        re.fullmatch(rf"(-[LB])?{inside}|{linker}|-[lDUIOgmf].*|-W(?!l,).*|-(B|s|shared|pthread|isystem)", argument)
    )


def split_output(directory: str, argv: Sequence[str]) -> tuple[Command, str]:
    """The command, and the path of the file that it would have written."""
    remaining_arguments = [
        argument
        for previous, argument in zip(["", *argv], argv)
        if previous not in _OUTPUT_OPTIONS and argument not in _OUTPUT_OPTIONS + _OUTPUT_SWITCHES
    ]
    return Command(directory, tuple(remaining_arguments)), os.path.join(directory, argv[argv.index("-o") + 1])


def add_flags(command: Command, flags: Sequence[str]) -> Command:
    return command._replace(argv=(*command.argv, *(flag for flag in flags if flag not in command.argv)))


def resolve_include_flags(argv: Sequence[str], directory: str, project_directory: str) -> list[str]:
    """Make a relative `-I` absolute if it exists only in `project_directory`, where compilers ran before ninja."""

    def resolve_flag(argument: str) -> str:
        path = os.path.join(project_directory, argument[2:])
        is_misplaced = os.path.isdir(path) and not os.path.isdir(os.path.join(directory, argument[2:]))
        return f"-I{path}" if argument.startswith("-I") and is_misplaced else argument

    return list(map(resolve_flag, argv))


def redirect_sources(command: Command, old_root: str, new_root: str, excluded: Sequence[str]) -> Command:
    """Replace `old_root` with `new_root` in the command's paths, except below the directories `excluded`."""
    pattern = re.compile(f"({'|'.join(map(re.escape, (*excluded, old_root)))})(?=/|$)")

    def redirect_path(text: str) -> str:
        return pattern.sub(lambda match: new_root if match[1] == old_root else match[1], text)

    return Command(redirect_path(command.directory), tuple(map(redirect_path, command.argv)))


def raise_cxx_standard(command: Command, minimum: int) -> Command:
    """Raise a hard-coded `-std` to the oldest standard that torch's headers accept."""

    def upgrade_standard_flag(argument: str) -> str:
        match = _STANDARD.fullmatch(argument)
        return f"{match[1]}{minimum}" if match and int(match[2]) < minimum else argument

    return command._replace(argv=tuple(map(upgrade_standard_flag, command.argv)))


def remove_preprocessor_flags(command: Command) -> Command:
    """Return the arguments that are not specific to the preprocessor."""
    return command._replace(
        argv=tuple(argument for argument in command.argv if not re.fullmatch(r"-[DUI].+|-include.+", argument))
    )


def get_gcc_options(command: Command) -> Command | None:
    """The command without its source and macros, if it is gcc compiling C++ in a way that can be split in two."""
    if not can_split(command.argv, command.source):
        return None
    return command._replace(
        argv=tuple(argument for argument in remove_preprocessor_flags(command).argv if not SOURCE.fullmatch(argument))
    )


def restrict_architectures(commands: Sequence[Command], usable: Mapping[str, Sequence[str]]) -> list[Command]:
    """Make nvcc compile for the chosen GPUs and no others, whatever list a project has built in.

    `usable` gives each GPU's machine codes, best first. Projects may split their kernels by architecture on
    purpose, so a GPU is added to a command only if no other command serves it, or the command serves none.
    """
    offered = {
        code
        for command in commands
        for group in _split_architecture_options(command)[1]
        for code in _parse_machine_codes(group)
    }
    unserved = [gpu for gpu, codes in usable.items() if offered.isdisjoint(codes)]
    return [_restrict_command(command, usable, unserved) if command.is_nvcc else command for command in commands]


def _restrict_command(command: Command, usable: Mapping[str, Sequence[str]], unserved: Sequence[str]) -> Command:
    others, groups = _split_architecture_options(command)
    offered = {code for group in groups for code in _parse_machine_codes(group)}
    best = {next((code for code in codes if code in offered), None) for codes in usable.values()}
    remaining_groups = [group for group in groups if best.intersection(re.findall(r"_(\d+[af]?)", " ".join(group)))]
    if offered and not any(code.isdigit() for code in offered):  # written for architecture-specific instructions
        remaining_groups, added = remaining_groups or groups, []
    else:
        added = list(unserved if remaining_groups else usable)
    if remaining_groups == groups and not added:
        return command
    flags = [f"-gencode=arch=compute_{gpu},code=sm_{gpu}" for gpu in added]
    return command._replace(argv=(*others, *(argument for group in remaining_groups for argument in group), *flags))


def _split_architecture_options(command: Command) -> tuple[list[str], list[list[str]]]:
    """Return the other arguments, and the architecture options: each `-gencode`, and `-arch` with its `-code`."""
    others: list[str] = []
    groups: list[list[str]] = []
    shorthand: list[str] = []
    argv = iter(command.argv)
    for argument in argv:
        match = _ARCHITECTURE.fullmatch(argument) if command.is_nvcc else None
        if match is None:
            others.append(argument)
            continue
        option = [argument] if "=" in argument else [argument, next(argv, "")]
        if match[1]:
            groups.append(option)
        else:
            shorthand += option
    return others, [*groups, shorthand] if shorthand else groups


def _parse_machine_codes(group: Sequence[str]) -> list[str]:
    return re.findall(r"sm_(\d+[af]?)", " ".join(group))
