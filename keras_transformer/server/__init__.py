"""The embedded model server. core/ loads and runs the models, and app.py puts the three APIs on top of it."""
