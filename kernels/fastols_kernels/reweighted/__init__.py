"""One reweighting loop, for generalised linear models and for Huber's loss."""
