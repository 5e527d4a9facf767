"""Training runs. Start at run.py, which calls planning.py, and then `fit` with callback.py."""
