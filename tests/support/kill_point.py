"""Runs `provision` and signals it at a numbered kill point: `kill_point.py LOG INDEX SIGNAL SCOPE ARGUMENT...`.

A kill point is the first use of a distinct call stack that changes a file or starts a process, as seen by an audit
hook. The signal precedes that operation. LOG gets one line for each kill point; an INDEX of 0 only counts them.
"""

import os
import runpy
import sys
import threading

MUTATING_EVENTS = {
    *("os.chmod", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.utime"),
    *("shutil.copyfile", "shutil.rmtree", "subprocess.Popen"),
}


def get_call_stack():
    frame, locations = sys._getframe(), []
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("importlib._bootstrap"):  # bytecode writes depend on earlier runs
            return ()
        if module.startswith("provision."):
            locations.append(f"{module}:{frame.f_lineno}")
    return tuple(locations)


def install_kill_hook(log_path, kill_index, signal_number, scope):
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    kill_points, lock = set(), threading.RLock()

    def count_event(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (is_write or event in MUTATING_EVENTS) or not (stack := get_call_stack()):
            return
        with lock:
            if (event, stack) in kill_points:
                return
            kill_points.add((event, stack))
            os.write(log_descriptor, f"{event} {' '.join(stack)}\n".encode())
            if len(kill_points) == kill_index:
                (os.killpg if scope == "group" else os.kill)(os.getpid(), signal_number)

    sys.addaudithook(count_event)


if __name__ == "__main__":
    install_kill_hook(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    del sys.argv[1:5]
    runpy.run_module("provision", run_name="__main__", alter_sys=True)
