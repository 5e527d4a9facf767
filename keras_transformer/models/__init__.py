"""The Transformer, its config, LoRA, and a model folder to and from Keras."""
