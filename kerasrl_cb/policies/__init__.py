"""The Keras models: the base policy, its settings and mixins, export, and the algorithms."""
