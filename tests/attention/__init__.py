"""Attention: the function, the modules and the raw passes."""
