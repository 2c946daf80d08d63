"""The fixture `bucket`: an empty one on a real S3 server, which this process and its children reach."""

import pytest

from benchmarks.bucket import server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not server.MINIO:
        pytest.skip("MinIO is not installed: `make .venv-minio/ready` does that")
    with server.minio(tmp_path_factory.mktemp("minio")) as address:
        yield address


@pytest.fixture
def bucket(minio, monkeypatch):
    with server.Bucket(minio) as made:
        made.files.clear_instance_cache()  # or a command in this process would use the last proxy
        # With one attempt, an outage shows at once.
        for name, value in {**made.variables, "AWS_MAX_ATTEMPTS": "1"}.items():
            monkeypatch.setenv(name, value)
        yield made
