"""The page for trying a model in a browser."""
