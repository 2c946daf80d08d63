"""A real S3 server on loopback, MinIO, and a proxy in front of it with which a test makes outages."""

import contextlib
import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request
from itertools import count

import pytest

from tests.programs import PATIENCE, ROOT

MINIO = shutil.which("minio", path=f"{ROOT}/.venv-minio/bin:{os.environ['PATH']}")
USER, PASSWORD = "leakwatch", "only-for-tests"
_numbers = count()


class Proxy(socketserver.ThreadingTCPServer):
    """`state` is "up", "down" to drop each connection, or "hung" to leave it unanswered."""

    daemon_threads = True
    block_on_close = False

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.state, self.turned_away = target, "up", 0

    def finish_request(self, client, address):
        with contextlib.suppress(OSError), socket.create_connection(self.target) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                self.turned_away += self.state != "up"
                while self.state == "hung":
                    time.sleep(0.05)
                if self.state == "down" or not (data := source.recv(2**16)):
                    return
                (server if source is client else client).sendall(data)


class Bucket:
    """`variables` lead a program to it through the proxy. `files` goes to it directly."""

    def __init__(self, address):
        import s3fs

        self.name = f"bucket-{next(_numbers)}"
        self.url, self.proxy = f"s3://{self.name}/logs", Proxy(address)
        self.files = s3fs.S3FileSystem(
            key=USER,
            secret=PASSWORD,
            endpoint_url="http://{}:{}".format(*address),
            use_listings_cache=False,
        )
        self.files.mkdir(self.name)
        self.variables = {
            "AWS_ENDPOINT_URL": "http://{}:{}".format(*self.proxy.server_address),
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # so that an outage shows at once
        }

    def names(self):
        return [each.removeprefix(f"{self.name}/logs/") for each in self.files.find(self.url)]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not MINIO:
        pytest.skip("MinIO is not installed: `make .venv-minio/ready` does that")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    folder, place = tmp_path_factory.mktemp("minio"), "{}:{}".format(*address)
    variables = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [MINIO, "server", "--quiet", "--address", place, folder / "data"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            deadline = time.monotonic() + PATIENCE
            while True:
                with contextlib.suppress(OSError):
                    opener.open(f"http://{place}/minio/health/cluster").close()
                    break
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield address
        finally:
            server.kill()


@pytest.fixture
def bucket(minio, monkeypatch):
    """An empty bucket, which this process and its children can reach."""
    made = Bucket(minio)
    made.files.clear_instance_cache()  # or a command in this process would use the last proxy
    for name, value in made.variables.items():
        monkeypatch.setenv(name, value)
    with made.proxy:
        threading.Thread(target=made.proxy.serve_forever, args=[0.05], daemon=True).start()
        yield made
        made.proxy.state = "down"
        made.proxy.shutdown()
