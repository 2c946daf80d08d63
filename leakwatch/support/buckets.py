"""A folder in a bucket, as the user names it: a URL that fsspec knows."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec

from leakwatch.support.extras import needs
from leakwatch.support.masking import masked

_URL = re.compile(r"([A-Za-z][A-Za-z\d+.-]+)://(.*)", re.DOTALL)
# For these schemes, the module that fsspec needs and our extra that installs it.
_NEEDS = {
    scheme: (module, extra)
    for extra, module, schemes in (
        ("s3", "s3fs", "s3 s3a"),
        ("gcs", "gcsfs", "gs gcs"),
        ("azure", "adlfs", "az abfs abfss"),
    )
    for scheme in schemes.split()
}
_UNUSABLE = {
    "memory": "memory:// exists only within one process",
    "http": "a web address cannot be listed or written to; give the bucket's own, such as s3://…",
}


class UnusableUrl(Exception):
    """Its text is a clause that says why."""


@dataclass(frozen=True)
class Bucket:
    url: str  # with no slash at its end. It may have a password in it.

    def __str__(self) -> str:
        """To be shown. Only the part before the path is masked, since the path must lead to the run."""
        scheme, _, rest = self.url.partition("://")
        owner, at, rest = rest.rpartition("@")
        path, mark, query = rest.partition("?")
        return masked(f"{scheme}://{owner}{at}") + path + masked(mark + query)

    def __truediv__(self, name: str) -> Bucket:
        return Bucket(f"{self.url}/{name}") if name else self


def bucket_named(text: str) -> Bucket | None:
    """None if the text is no URL. Raises UnusableUrl, or ModuleNotFoundError if its library is missing."""
    if not (url := _URL.fullmatch(text.strip())):
        return None
    scheme, path = url[1].lower(), url[2].rstrip("/")
    if reason := _UNUSABLE.get(scheme.replace("https", "http")):
        raise UnusableUrl(reason)
    if not path:
        raise UnusableUrl("it names no bucket")
    module, extra = _NEEDS.get(scheme, (None, "fsspec"))
    with needs(extra):
        if module is None:
            _require_file_system(scheme)
        elif find_spec(module) is None:  # it is not imported: only the uploader will need it
            raise ModuleNotFoundError(f"No module named {module!r}", name=module)
    return Bucket(f"{scheme}://{path}")


def _require_file_system(scheme: str) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(scheme)
    except (
        ImportError,
        ValueError,
    ) as error:  # fsspec says what to install, if it knows the scheme
        raise UnusableUrl(str(error)) from None
