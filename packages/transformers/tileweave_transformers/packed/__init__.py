"""Experts that stay quantised.

`formats` and `nf4` turn stored tensors into a `Packed`, `checkpoint` reads files, and `loading`
builds a model from them. `conversion` takes the forms that other libraries have built in memory.
"""
