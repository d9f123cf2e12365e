"""The rules that hold for every op."""
