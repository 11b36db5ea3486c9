"""Using a trained model: `run` finds and loads one, to `evaluate`, `sample` or `export`."""
