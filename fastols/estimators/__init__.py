"""The entry points: each kind of model, from its arguments to its result."""
