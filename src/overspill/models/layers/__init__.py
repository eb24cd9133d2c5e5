"""The layers that families share, one module per layer type.

A layer's constructor reads its hyperparameters from a `ConfigReader` and looks up its tensors in a `WeightIndex`.
Calling the layer records its ops. In shape comments, `tokens` is the token count of the whole ragged batch.
"""
