"""The `train` command's run: recipes, data preparation, checkpoints and validation."""
