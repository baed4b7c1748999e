"""Keeping the converters' logs off the user's terminal."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator

from kerasrl_cb.compute.tracing import TRACING_LOCK

_NATIVE_LOG = re.compile(
    rb"([IWE]\d{4} [\d:.]+ +\d+|[\d-]+ [\d:.]+: [IWE]) \S+\.(cc|h):\d+\].*\n"
    rb"|WARNING: All log messages before absl::InitializeLog.*\n"
    rb"|INFO: Created TensorFlow Lite .*\n"
    rb"|^(loc\(.*\): )?error: ('tfl?\.|failed (while converting|to legalize)).*\n",
    re.MULTILINE,
)


def _flush() -> None:
    # `sys.stderr` may be None or closed.
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sys.stderr.flush()


@contextlib.contextmanager
def quiet_stderr() -> Iterator[None]:
    """Hides what native converters write to file descriptor 2.

    Other threads write there too. If there are any, all but the converters' lines is passed on
    when the block ends.
    """
    with TRACING_LOCK, tempfile.TemporaryFile("a+b", buffering=0) as held:
        has_company = threading.active_count() > 1
        _flush()
        with open(os.dup(2), "wb") as original:
            try:
                os.dup2(held.fileno(), 2)
                yield
            finally:
                _flush()
                os.dup2(original.fileno(), 2)
                if has_company:
                    held.seek(0)
                    original.write(_NATIVE_LOG.sub(b"", held.read()))
