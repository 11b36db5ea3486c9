"""The expert FFN on the `ascend910b` plans."""
