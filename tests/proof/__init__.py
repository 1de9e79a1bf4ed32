"""Checks of the C library that go beyond single tests. See docs/testing.md."""
