"""The page for trying a model in a browser. `playground_routes` serves it."""
