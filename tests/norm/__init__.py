"""RMSNorm and its quantised backward."""
