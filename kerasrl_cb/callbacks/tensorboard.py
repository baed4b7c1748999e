"""Writes `hist_data` and `media` beside the scalars of Keras's `TensorBoard` callback."""

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute import private_keras
from kerasrl_cb.utils.archive import Json


def _as_images(item: object) -> np.ndarray | None:
    """A picture or a stack of them as [count, height, width, channels]; None for other media."""
    try:
        images = np.asarray(item)
    except ValueError:
        return None
    if images.dtype.kind not in "biuf" or not 2 <= images.ndim <= 4 or not images.size:
        return None
    if images.ndim == 2 or images.shape[-1] > 4:
        images = images[..., None]
    if images.dtype.kind in "iu":
        images = np.clip(images, 0, 255).astype(np.uint8)
    else:
        images = images.astype(np.float32)
    return images.reshape(-1, *images.shape[-3:])


def write_episode_summaries(
    callback: keras.callbacks.TensorBoard, result: Json, epoch: int
) -> None:
    for figures, validation in ((result, False), (result.get("evaluation"), True)):
        if not figures:
            continue
        with private_keras.tensorboard_writer(callback, validation=validation).as_default(epoch):
            for name, values in figures.get("hist_stats", {}).items():
                finite = np.asarray(values, float)
                if (finite := finite[np.isfinite(finite)]).size:
                    tf.summary.histogram(name, finite)
            for name, items in figures.get("episode_media", {}).items():
                if items and (images := _as_images(items[-1])) is not None:
                    tf.summary.image(name, images)
