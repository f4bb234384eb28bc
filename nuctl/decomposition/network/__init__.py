"""The convolutional network and its training. Only `layers` and its importers load TensorFlow."""
