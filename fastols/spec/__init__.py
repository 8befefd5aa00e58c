"""From a call's arguments to a description of its model."""
