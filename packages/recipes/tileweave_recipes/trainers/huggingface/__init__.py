"""Models as transformers has them.

`source` loads a pretrained one and `original` writes it back. `families` maps the recipes' own
models' settings, and `weights` their tensors. `own_class` serves those that transformers lacks.
"""
