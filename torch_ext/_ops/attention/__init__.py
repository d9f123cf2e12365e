"""Attention, alone and as a block with its projections."""
