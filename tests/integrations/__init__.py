"""Patched models, Apex and distributed training."""
