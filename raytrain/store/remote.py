"""What an object store needs beyond pyarrow's defaults."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
from pyarrow import fs as pafs

# The SDK doubles its wait from 50 ms, so these are 25 s and 0.4 s.
_PATIENT_ATTEMPTS, _HASTY_ATTEMPTS = 10, 4
# pyarrow copies what it has yet to send, without a limit. This feeds its 8 threads a part each.
_BYTES_IN_FLIGHT = 80 * 2**20


class S3(pafs.S3FileSystem):
    """Waits out an outage, also in Ray's processes: the stock class pickles without its retries."""

    def __init__(self, attempts: int = _PATIENT_ATTEMPTS, **options: Any) -> None:
        if "allow_delayed_open" in options:  # a small file then takes one request and not three
            options["allow_delayed_open"] = True
        super().__init__(**options, retry_strategy=pafs.AwsDefaultS3RetryStrategy(attempts))

    def __reduce__(self) -> Any:
        return _s3, super().__reduce__()[1]


def _s3(options: dict[str, Any]) -> S3:
    return S3(**options)


def options_of(fs: pafs.FileSystem) -> dict[str, Any]:
    """The arguments that make a remote filesystem again."""
    return fs.__reduce__()[1][0]


def open_uri(uri: str) -> tuple[pafs.FileSystem, str, str]:
    """The filesystem, the path in it, and a URI that leads there from any node."""
    fs, path = pafs.FileSystem.from_uri(uri)
    if not isinstance(fs, pafs.S3FileSystem):
        return fs, path, uri
    options = options_of(fs)
    # It came from this process's AWS_ENDPOINT_URL. A worker that lacks that would turn to AWS.
    if options["endpoint_override"] and "endpoint_override=" not in uri:
        uri += f"{'&' if '?' in uri else '?'}endpoint_override={options['endpoint_override']}"
    return S3(**options), path, uri


def probe(fs: pafs.FileSystem, path: str) -> None:
    """Raise at once if the store is out of reach, refuses us, or lacks the bucket."""
    if isinstance(fs, S3):
        fs = S3(_HASTY_ATTEMPTS, **options_of(fs))
    bucket = path.partition("/")[0]
    is_empty = not fs.get_file_info(pafs.FileSelector(path, allow_not_found=True))
    if is_empty and bucket and fs.get_file_info(bucket).type == pafs.FileType.NotFound:
        raise OSError(f"there is no bucket {bucket!r}")


def upload(fs: pafs.FileSystem, path: str, blocks: Sequence[pa.Buffer]) -> None:
    """pyarrow cannot abandon an upload: a stream that is closed or dropped publishes what it has.

    So it runs where Ctrl-C does not reach it.
    """
    if threading.current_thread() is not threading.main_thread():
        return _upload(fs, path, blocks)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: None)  # the pool would not wait for a thread that Ctrl-C met starting
        return thread.submit(_upload, fs, path, blocks).result()


def _upload(fs: pafs.FileSystem, path: str, blocks: Sequence[pa.Buffer]) -> None:
    file, sent = fs.open_output_stream(path, compression=None), 0
    try:
        for block in blocks:
            for start in range(0, block.size, _BYTES_IN_FLIGHT):
                file.write(block[start : start + _BYTES_IN_FLIGHT])
                if file.tell() - sent >= _BYTES_IN_FLIGHT:
                    file.flush()
                    sent = file.tell()
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
            fs.delete_file(path)  # only if closing has published a stump
        raise
    file.close()
