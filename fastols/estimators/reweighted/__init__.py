"""`glm` and `huber`, which share one reweighting loop."""
