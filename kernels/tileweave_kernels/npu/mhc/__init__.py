"""The mHC boundary on the `ascend910b` plans."""
