"""Starts an embedded Ray's workers by forking one process that has done the imports.

Every Ray Train and Tune actor is a new Python process that spends seconds importing the same
modules. Ray is told to run this file in place of its worker launcher. That is a client, which
passes its arguments, environment and streams to the server and then waits for the forked worker.

The file imports only the standard library at the top, because the client has to start at once.
"""

import json
import os
import socket
import sys

_SOCKET = "RAYTRAIN_FORK_SERVER"
_STOCK_LAUNCHER = "RAYTRAIN_STOCK_LAUNCHER"
_CONTEXT = "--serialized-runtime-env-context="


def client_environment(socket_path: str, stock_launcher: str) -> dict[str, str]:
    return {_SOCKET: socket_path, _STOCK_LAUNCHER: stock_launcher}


def launch(arguments: list[str]) -> None:
    """What Ray's launcher does, for a worker whose runtime environment is only variables."""
    given = next((a.removeprefix(_CONTEXT) for a in arguments if a.startswith(_CONTEXT)), "{}")
    context = {key: value for key, value in json.loads(given).items() if value}
    variables = context.pop("env_vars", {})
    # Both are read when a process starts, and Ray expands the $NAMEs in a value.
    plain = not any(k.startswith(("PYTHON", "LD_")) or "$" in v for k, v in variables.items())
    argv = [a for a in arguments if not a.startswith((_CONTEXT, "--language="))]
    if plain and context in ({}, {"py_executable": sys.executable}) and argv[0].endswith(".py"):
        request = {"argv": argv, "environment": {**os.environ, **variables}}
        try:
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(os.environ[_SOCKET])
            socket.send_fds(connection, [b"!"], [0, 1, 2])
            connection.sendall(json.dumps(request).encode() + b"\n")
            if connection.recv(1):
                connection.recv(1)  # returns when the worker has ended
                return
        except OSError:
            pass  # the server is gone, so this worker starts the slow way
    os.execv(sys.executable, [sys.executable, os.environ[_STOCK_LAUNCHER], *arguments])


def serve(listener: socket.socket, modules: list[str]) -> None:
    """Import `modules`, then fork a worker for each client, until standard input closes."""
    import gc
    import importlib
    import select
    import signal

    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or each worker's first collection would copy every page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the workers
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _become_worker(connection)
            return
        connection.close()


def _become_worker(connection: socket.socket) -> None:
    import runpy
    import threading

    os.setpgid(0, 0)  # Ray ends a worker's whole process group
    for number, stream in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    request = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv = request["argv"]
    connection.send(b"!")

    def end_with_client() -> None:
        connection.recv(1)
        os._exit(1)

    threading.Thread(target=end_with_client, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])
    else:
        launch(sys.argv[1:])
