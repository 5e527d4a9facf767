"""Language tags, a model's directions, and the one place that chooses among them."""
