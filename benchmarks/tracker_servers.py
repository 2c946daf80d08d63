"""Real trackers that stay on this host, and what they have stored. The tests use these too."""

import contextlib
import json
import socket
import sqlite3
import struct
import threading
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from benchmarks import trial

# Both clients report on their own use unless they are told not to.
ON_THIS_HOST = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_X_DISABLE_STATS": "true",
}
_BLOCK_BYTES, _HEADER_BYTES = 32 * 1024, 7  # of W&B's log, which has LevelDB's format


@contextlib.contextmanager
def mlflow_server(folder):
    """Yields its port. It stores in `folder / "mlflow.db"`, with the artifacts beside that."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = ["-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    variables = {**ON_THIS_HOST, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with trial.running(command, folder, cwd=folder, **variables) as process:
        while True:
            assert process.poll() is None, (folder / "output").read_text()
            with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.2)
        yield port


class Proxy:
    """Stands before a server. Its `state` is "healthy", "slow", "hung" or "dead"."""

    SLOW_SECONDS = 2.0

    def __init__(self, port):
        self.state, self._port = "healthy", port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.state = "dead"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in (client, server, True), (server, client, False):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, is_request):
        with source, contextlib.suppress(OSError):
            try:
                while (data := source.recv(65536)) and self.state != "dead":
                    if is_request and self.state == "slow":
                        time.sleep(self.SLOW_SECONDS)
                    while self.state == "hung":
                        time.sleep(0.05)
                    target.sendall(data)
            finally:
                target.shutdown(socket.SHUT_RDWR)


def mlflow_runs(database):
    """By their names, read from the tables, which spares the import of MLflow."""
    runs = {}
    with contextlib.closing(sqlite3.connect(database, timeout=60)) as tables:
        for run_id, name, status in tables.execute("SELECT run_uuid, name, status FROM runs").fetchall():
            metrics = defaultdict(list)
            query = "SELECT key, step, value FROM metrics WHERE run_uuid = ? ORDER BY timestamp"
            for key, step, value in tables.execute(query, [run_id]):
                metrics[key].append((step, value))
            tags = dict(tables.execute("SELECT key, value FROM tags WHERE run_uuid = ?", [run_id]))
            files = Path(database).parent.glob(f"**/{run_id}/artifacts/leakwatch/diagnosis.txt")
            text = "".join(file.read_text() for file in files)
            runs[name] = {"status": status, "metrics": dict(metrics), "tags": tags, "file": text}
    return runs


def wandb_runs(folder):
    """The offline runs there, by their ids."""
    return {log.stem.removeprefix("run-"): _wandb_run(log) for log in folder.glob("offline-*/*.wandb")}


def _wandb_run(log):
    run = {"rows": [], "summary": {}, "alerts": [], "files": set(), "exit": None}
    for record in _records(log.read_bytes()):
        match record.WhichOneof("record_type"):
            case "history":
                run["rows"].append(_values(record.history.item))
            case "summary":
                run["summary"] |= _values(record.summary.update)
            case "alert":
                run["alerts"].append((record.alert.title, record.alert.text))
            case "files":
                run["files"] |= {file.path for file in record.files.files}
            case "exit":
                run["exit"] = record.exit.exit_code
    files = log.parent.glob("files/leakwatch/diagnosis.txt")
    return run | {"file": "".join(file.read_text() for file in files)}


def _values(items):
    return {it.key or ".".join(it.nested_key): json.loads(it.value_json) for it in items}


def _records(data):
    from wandb.proto.wandb_internal_pb2 import Record

    at, pieces = _HEADER_BYTES, b""
    while True:
        if (left := -at % _BLOCK_BYTES) < _HEADER_BYTES:
            at += left
        if at + _HEADER_BYTES > len(data):
            return
        _, length, kind = struct.unpack_from("<IHB", data, at)
        at += _HEADER_BYTES + length
        pieces += data[at - length : at]
        if kind in (1, 4) and at <= len(data):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""
