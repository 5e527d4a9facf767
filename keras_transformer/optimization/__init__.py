"""Training (section 5): schedules, the loss, metrics and the train step."""
