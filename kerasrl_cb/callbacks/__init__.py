"""RLlib's hooks, the bridge to Keras's, metrics, and the built-in callbacks."""

from kerasrl_cb.callbacks.binding import MultiCallbacks, make_callback, make_multi_callbacks
from kerasrl_cb.callbacks.checkpoint import Checkpoint
from kerasrl_cb.callbacks.hooks import DefaultCallbacks
from kerasrl_cb.callbacks.memory_tracking import MemoryTrackingCallbacks
from kerasrl_cb.callbacks.metrics_logger import MetricsLogger
from kerasrl_cb.callbacks.re3 import RE3UpdateCallbacks
from kerasrl_cb.callbacks.recorder import SampleRecorder
from kerasrl_cb.callbacks.stop_at import StopAt
from kerasrl_cb.callbacks.video import VideoRecorder

RLlibCallback = DefaultCallbacks

__all__ = [
    "Checkpoint",
    "DefaultCallbacks",
    "MemoryTrackingCallbacks",
    "MetricsLogger",
    "MultiCallbacks",
    "RE3UpdateCallbacks",
    "RLlibCallback",
    "SampleRecorder",
    "StopAt",
    "VideoRecorder",
    "make_callback",
    "make_multi_callbacks",
]
