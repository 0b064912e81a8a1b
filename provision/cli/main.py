"""The command's entry point. `run` starts its program before anything else is loaded."""

import os
import sys

from provision.standalone import activate, project


def main() -> None:
    if sys.argv[1:2] == ["run"] and os.name == "posix":
        _run_directly(sys.argv[2:])
    import gc

    from provision.cli.lazy_imports import enable_lazy_imports
    from provision.cli.signals import exit_if_signalled, install_signal_handlers

    enable_lazy_imports()
    gc.set_threshold(100_000)  # at the default of 700, garbage collection takes a tenth of the start-up time
    command = next((argument for argument in sys.argv[1:] if not argument.startswith("-")), None)
    try:
        if command not in ("run", "shell"):  # their subprocess is the user's program, which handles signals itself
            install_signal_handlers()
        from provision.cli.app import run_app

        status = run_app(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    finally:
        exit_if_signalled()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            status = status or 1
    # Finalization takes 20 ms, and rattler's threads can abort an interpreter that is shutting down.
    os._exit(status)


def _run_directly(argv: "list[str]") -> None:
    """Execute the program, or return so that the full command can report the problem."""
    options: dict[str, str] = {}
    while argv and argv[0].startswith("-") and argv[0] != "--":
        (name, has_value, value), argv = argv[0].partition("="), argv[1:]
        if name in ("--prefix", "--environment") and not has_value and argv:
            value, argv = argv[0], argv[1:]
        if (name, bool(value)) not in (("--prefix", True), ("--environment", True), ("--no-sync", False)):
            return
        options[name] = value
    environment = options.get("--environment")
    prefix = os.path.expanduser(options.get("--prefix") or project.find_default_prefix(environment))
    if "--prefix" in options and environment:
        return
    if options.keys() <= {"--environment"} and project.find_outdated_recipe(prefix, environment):
        return
    command, directory = (argv[1:], None) if argv[:1] in ([], ["--"]) else project.expand_task(prefix, argv)
    if command and command[0][:1] not in ("-", "") and (rows := activate.read_activation(prefix)):
        import _signal  # type: ignore[import-not-found]  # `signal` takes 3 ms to load

        # Python ignores these, and a program would inherit that.
        ignored = {number: _signal.signal(number, _signal.SIG_DFL) for number in (_signal.SIGPIPE, _signal.SIGXFSZ)}
        try:
            if directory:
                os.chdir(directory)
            os.execvpe(command[0], command, activate.apply_activation(rows, dict(os.environ)))
        except OSError:
            for number, handler in ignored.items():
                _signal.signal(number, handler)
