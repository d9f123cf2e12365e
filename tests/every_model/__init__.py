"""`make test-every-model`: patched against stock, on every type of model in transformers."""
