"""The recipes' models as transformers has them: `families` maps settings, `weights` tensors."""
