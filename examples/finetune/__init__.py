"""Fine-tunes a sentence encoder on padded text, with and without `torch_ext.patch`."""
