"""Helpers shared by the test suites. Not part of the distribution."""
