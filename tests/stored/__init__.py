"""Files that released versions wrote, and the tests that they still open."""
