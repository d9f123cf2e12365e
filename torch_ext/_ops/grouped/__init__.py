"""Grouped matmul."""
