"""TensorFlow and Keras, with logging suppressed. The import takes seconds, so import this only to train."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from nuctl.errors import NuctlError
from nuctl.heavy_imports import accelerate_imports

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN prints a banner at every log level, and XLA does not use it.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# One compiled loop cannot use several cores, so nuctl runs one process on each instead.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")

_users_backend = os.environ.get("KERAS_BACKEND")
os.environ["KERAS_BACKEND"] = "tensorflow"

# Neither library requires these, which serve their plots, audio and image files, and model conversion.
with accelerate_imports("jax", "matplotlib", "PIL", "scipy.signal", "scipy.sparse", "scipy"):
    import keras
    import tensorflow as tf

# Keras has read the variable. Restore it for the subprocesses that the user starts.
del os.environ["KERAS_BACKEND"]
if _users_backend is not None:
    os.environ["KERAS_BACKEND"] = _users_backend
tf.get_logger().setLevel("ERROR")

__all__ = ["keras", "tf", "use_single_precision"]


@contextmanager
def use_single_precision() -> Iterator[None]:
    """Build layers and optimisers in float32, overriding keras.json. Usable as a decorator.

    Keras's settings are process-wide, so they are restored on exit.
    """
    if (backend := keras.config.backend()) != "tensorflow":
        raise NuctlError(
            f"Keras uses the backend {backend} in this process, but nuctl's network needs TensorFlow; "
            'use `method="chi2"`, or a new Python process'
        )
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(policy)
