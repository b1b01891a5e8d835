"""Write an HDF5 file on disk, so that HDF5 never sees a write fail: it can crash the process when one does."""

import io
import signal
import threading
import traceback
from collections.abc import Buffer, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

import h5py


class Hdf5Output(NamedTuple):
    """An open file. Call `raise_deferred_error` after each block: after a failure, writes accumulate in memory."""

    file: h5py.File
    raise_deferred_error: Callable[[], None]


@contextmanager
def open_hdf5_output(path: Path, mode: Literal["w", "r+"] = "w") -> Iterator[Hdf5Output]:
    """Create or modify the HDF5 file at `path`.

    Raises:
        OSError: A write failed, for example on a full disk. The file is then corrupt.
    """
    with _ErrorDeferringFile(path, "w+" if mode == "w" else mode) as raw_file, ExitStack() as signal_handlers:
        if threading.current_thread() is threading.main_thread():  # no other thread runs signal handlers
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(signal_number)):
                    signal_handlers.callback(signal.signal, signal_number, handler)
                    signal.signal(signal_number, partial(_run_signal_handler, raw_file, handler))
        with h5py.File(raw_file, mode) as file:
            yield Hdf5Output(file, raw_file.raise_deferred_error)
    raw_file.raise_deferred_error()


class _ErrorDeferringFile(io.FileIO):
    """A file whose writes never raise. After an error it keeps them in memory, because HDF5 reads them back."""

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self.deferred_error: BaseException | None = None
        self._unwritten_ranges: list[tuple[int, bytes]] = []  # the offset and the data, in order of writing

    def raise_deferred_error(self) -> None:
        if self.deferred_error:
            raise self.deferred_error

    def write(self, buffer: Buffer, /) -> int:
        data = memoryview(buffer).cast("B")
        offset = self.tell()
        written_count = 0
        try:
            while written_count < len(data) and not self.deferred_error:
                written_count += super().write(data[written_count:])
        except OSError as error:
            self.deferred_error = error.with_traceback(None)  # the traceback would keep a view of HDF5's buffer
        if written_count < len(data):
            self._unwritten_ranges.append((offset, bytes(data)))
            self.seek(offset + len(data))
        return len(data)

    def readinto(self, buffer: Buffer, /) -> int:
        data = memoryview(buffer).cast("B")
        offset = self.tell()
        read_count = 0
        while read_count < len(data) and (byte_count := super().readinto(data[read_count:])):
            read_count += byte_count
        data[read_count:] = bytes(len(data) - read_count)
        for range_offset, range_data in self._unwritten_ranges:
            start, stop = max(offset, range_offset), min(offset + len(data), range_offset + len(range_data))
            if start < stop:
                data[start - offset : stop - offset] = range_data[start - range_offset : stop - range_offset]
        self.seek(offset + len(data))
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.deferred_error = self.deferred_error or error
            return 0


def _run_signal_handler(
    raw_file: _ErrorDeferringFile, handler: Callable[..., Any], signal_number: int, frame: FrameType | None
) -> None:
    """Run `handler`. If it raises inside a method of `raw_file`, which HDF5 is calling, defer the exception."""
    try:
        handler(signal_number, frame)
    except BaseException as error:
        function_names = (caller.f_code.co_qualname for caller, _ in traceback.walk_stack(frame))
        if not any(name.startswith(f"{_ErrorDeferringFile.__name__}.") for name in function_names):
            raise
        raw_file.deferred_error = error
