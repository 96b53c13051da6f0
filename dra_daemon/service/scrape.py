"""Fetch a page, and read one metric from it. Imported only when a pool needs either."""

import re
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from functools import cache
from http.client import HTTPException
from itertools import islice

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

MAX_SERIES = 1000
_PIECE_BYTES = 1 << 16


def sum_series(page: bytes, selector: str) -> float:
    if not (found := series(page, selector)):
        raise ValueError(f"the page has no {selector}")
    return float(sum(sample.value for sample in found))


def series(page: bytes, selector: str, suffix: str = "") -> list[Sample]:
    """Those that match `selector`: a name, optionally with `{label="value"}`."""
    (wanted,) = _samples(f"{selector} 0", "`metric` is not a name with optional labels")
    name = wanted.name + suffix
    # Parsing is slow and holds the interpreter's lock, so parse only the lines that matter.
    pattern = b"\n(" + re.escape(name.encode()) + rb"[ \t{][^\r\n]{1,4096})(?![^\r\n])"
    lines = [match[1] for match in islice(re.finditer(pattern, b"\n" + page), MAX_SERIES + 1)]
    if len(lines) > MAX_SERIES:
        raise ValueError(f"{name} has more than {MAX_SERIES} series")
    text = b"\n".join(lines).decode(errors="replace")
    return [
        sample
        for sample in _samples(text, "the page is not in Prometheus's text format")
        if wanted.labels.items() <= sample.labels.items()
    ]


def _samples(text: str, complaint: str) -> Iterator[Sample]:
    try:
        for family in text_string_to_metric_families(text):
            yield from family.samples
    except (ValueError, IndexError):
        raise ValueError(complaint) from None


@cache
def _opener(secure: bool) -> urllib.request.OpenerDirector:
    """No proxies, redirects or other schemes: root asks only the address that the policy names."""
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.HTTPSHandler() if secure else urllib.request.HTTPHandler())
    return opener


def fetch(url: str, timeout_s: float, max_bytes: int) -> bytes:
    """Stops reading once it has more than `max_bytes`."""
    deadline_s = time.monotonic() + timeout_s
    page = bytearray()
    try:
        with _opener(url.lower().startswith("https:")).open(url, timeout=timeout_s) as response:
            if response.status != 200:
                raise ValueError(f"the server answered with status {response.status}")
            while piece := response.read1(_PIECE_BYTES):
                page += piece
                if len(page) > max_bytes:
                    return bytes(page)
                if time.monotonic() > deadline_s:
                    raise ValueError("the page took longer than max_age to arrive")
            if response.length:
                raise ValueError("the page was cut short")
    except HTTPException:
        raise ValueError("the server does not speak HTTP properly") from None
    except urllib.error.URLError as error:
        raise ValueError(str(error.reason)) from None
    return bytes(page)
