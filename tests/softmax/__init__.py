"""Masked softmax with dropout."""
