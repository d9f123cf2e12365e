"""Grouped matmul and matmul-add."""
