"""How replay keeps one array of one column: as it is, or as frames that rows share."""

import math

import numpy as np

from kerasrl_cb.data.sample_batch import object_column, wide_enough

_MIN_FRAME_BYTES = 512
_POINTER_BYTES = 8
_REMEMBERED_FRAMES = 16_384


class ArrayStore:
    def __init__(self, example: np.ndarray) -> None:
        self.shape, self.dtype = example.shape[1:], example.dtype
        self.row_bytes = self.dtype.itemsize * math.prod(self.shape)

    def allocate(self, capacity: int) -> None:
        self.rows = np.zeros((capacity, *self.shape), self.dtype)

    def write(self, index: slice | np.ndarray, values: np.ndarray) -> None:
        self.rows = wide_enough(self.rows, values)
        self.rows[index] = values

    def read(self, index: np.ndarray) -> np.ndarray:
        return self.rows.take(index, axis=0)


class FramePool:
    """Gives equal frames one `bytes` object, which Python frees with the last row that has it."""

    def __init__(self) -> None:
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def share(self, frames: list[bytes]) -> list[bytes]:
        recent, older = self._recent, self._older
        return [recent.setdefault(frame, older.get(frame, frame)) for frame in frames]

    def age(self) -> None:
        if len(self._recent) > _REMEMBERED_FRAMES:
            self._older, self._recent = self._recent, {}


def picture_axes(example: np.ndarray) -> tuple[int, int] | None:
    """The height and width axes of a batch of images or stacks of them, if it is one."""
    shape = example.shape[1:]
    if len(shape) < 2 or example.dtype == object:
        return None
    channels_last = len(shape) > 2 and shape[-1] < min(shape[-3:-1])
    height = len(shape) - (2 if channels_last else 1)
    if example.shape[height] * example.shape[height + 1] * example.itemsize < _MIN_FRAME_BYTES:
        return None
    return height, height + 1


class FrameStore(ArrayStore):
    """Stores each frame once. It compares contents, so any way of stacking frames is served."""

    def __init__(self, example: np.ndarray, axes: tuple[int, int], pool: FramePool) -> None:
        super().__init__(example)
        self._axes, self._pool = axes, pool
        self._split_shape = np.moveaxis(example, axes, (-2, -1)).shape[1:]
        self._frames_per_row = math.prod(self._split_shape[:-2])
        self.frame_bytes = self.row_bytes // self._frames_per_row
        self.row_bytes = _POINTER_BYTES * self._frames_per_row

    def allocate(self, capacity: int) -> None:
        self.rows = np.empty((capacity, self._frames_per_row), object)
        self.rows[:] = object_column([bytes(self.frame_bytes)])

    def split(self, values: np.ndarray) -> list[bytes]:
        frames = np.moveaxis(values.astype(self.dtype, copy=False), self._axes, (-2, -1))
        return [frame.tobytes() for frame in frames.reshape(-1, *self._split_shape[-2:])]

    def write(self, index: slice | np.ndarray, values: np.ndarray) -> None:
        frames = self._pool.share(self.split(values))
        self.rows[index] = object_column(frames).reshape(-1, self._frames_per_row)

    def read(self, index: np.ndarray) -> np.ndarray:
        joined = bytearray().join(self.rows[index].ravel().tolist())
        frames = np.frombuffer(joined, self.dtype).reshape(-1, *self._split_shape)
        return np.moveaxis(frames, (-2, -1), self._axes)

    def number_frames(self, count: int, numbers: dict[bytes, int]) -> np.ndarray:
        """Each row's frames as their numbers, for saving. New frames are added to `numbers`."""
        places = [numbers.setdefault(f, len(numbers)) for f in self.rows[:count].ravel().tolist()]
        return np.array(places, np.int64).reshape(count, self._frames_per_row)
