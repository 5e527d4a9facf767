"""Pictures of attention, and learning curves."""
