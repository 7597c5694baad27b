"""Which device runs which layers of a model, and running them there."""
