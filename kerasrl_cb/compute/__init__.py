"""XLA, LiteRT and kernels: all that leans on the insides of TensorFlow and Keras."""
