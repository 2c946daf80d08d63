"""A real S3 server on loopback, MinIO, and a proxy in front of it that adds delays and outages."""

import contextlib
import os
import re
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request

from benchmarks.suite import ROOT

MINIO = shutil.which("minio", path=f"{ROOT}/.venv-minio/bin:{os.environ['PATH']}")
USER, PASSWORD = "leakwatch", "only-for-tests"
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /")


@contextlib.contextmanager
def minio(folder):
    """Yields its address, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    place = "{}:{}".format(*address)
    variables = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [MINIO, "server", "--quiet", "--address", place, folder / "data"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    direct.open(f"http://{place}/minio/health/cluster").close()
                    break
                time.sleep(0.1)
            yield address
        finally:
            server.kill()


class Proxy(socketserver.ThreadingTCPServer):
    """`state` is "up", "down" to drop each connection, or "hung" to leave it unanswered."""

    daemon_threads = True
    block_on_close = False

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.state, self.delay_seconds = target, "up", 0.0
        self.requests = self.turned_away = 0

    def finish_request(self, client, address):
        with contextlib.suppress(OSError), socket.create_connection(self.target) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                source = select.select([client, server], [], [])[0][0]
                self.turned_away += self.state != "up"
                while self.state == "hung":
                    time.sleep(0.05)
                if self.state == "down" or not (data := source.recv(2**16)):
                    return
                if source is client and _REQUEST.match(data):
                    self.requests += 1
                    time.sleep(self.delay_seconds)
                (server if source is client else client).sendall(data)


class Bucket:
    """`variables` lead a program to it through the proxy. `files` goes to it directly."""

    def __init__(self, address):
        import s3fs

        self.name = f"bucket-{os.urandom(4).hex()}"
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
        }

    def __enter__(self):
        threading.Thread(target=self.proxy.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.proxy.state = "down"
        self.proxy.shutdown()
        self.proxy.server_close()

    def names(self):
        return [each.removeprefix(f"{self.name}/logs/") for each in self.files.find(self.url)]
