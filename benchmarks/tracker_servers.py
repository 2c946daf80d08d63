"""Real trackers that stay on this host, and what they have stored. The tests use these too."""

import contextlib
import gzip
import json
import re
import socket
import sqlite3
import struct
import threading
import time
import urllib.request
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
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
        for run_id, name, status in tables.execute(
            "SELECT run_uuid, name, status FROM runs"
        ).fetchall():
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
    return {
        log.stem.removeprefix("run-"): _wandb_run(log) for log in folder.glob("offline-*/*.wandb")
    }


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


class MockWandb(ThreadingHTTPServer):
    """Gives W&B's online client the least that it needs, and keeps what it is sent."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WandbHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "k" * 40,
        }
        self.queries, self.streamed, self.files = (
            [],
            [],
            {},
        )  # each query is a name and its variables
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, query, variables):
        self.queries.append((re.search(r"\w+(?=\s*[({])", query)[0], variables))
        name = variables.get("name") or variables.get("run") or "run"
        project = {"name": "project", "entity": {"name": "team"}}
        run = {
            "id": "stored",
            "name": name,
            "displayName": name,
            "project": project,
            "config": "{}",
        }
        run |= {
            "state": "crashed",
            "summaryMetrics": '{"loss": 1}',
            "fileCount": 1,
            "sweepName": None,
        }
        files = [
            {"id": it, "name": it, "uploadUrl": f"{self.url}/files/{it}"}
            for it in variables.get("files") or variables.get("fileNames") or ()
        ]
        run["files"] = {"edges": [{"node": it} for it in files], "pageInfo": {"hasNextPage": False}}
        run["files"]["uploadHeaders"] = []
        return {
            "viewer": {
                "id": "user",
                "entity": "team",
                "username": "user",
                "email": "",
                "teams": {"edges": []},
            },
            "upsertBucket": {"bucket": run, "inserted": True},
            "serverInfo": {"features": []},
            **{f"{it}Type": {"fields": []} for it in ("Project", "Run", "File")},
            "project": {"run": run},
            "model": {"bucket": run},  # the older names
            "createRunFiles": {"runID": "stored", "uploadHeaders": [], "files": files},
        }


class _WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self._body())
        if self.path.endswith("/graphql"):
            self._reply({"data": self.server.answer(body["query"], body.get("variables") or {})})
        else:
            self.server.streamed.append(body)
            self._reply({})

    def do_PUT(self):
        self.server.files[self.path.removeprefix("/files/")] = self._body()
        self._reply({})

    def _body(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def _reply(self, answer):
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
