"""Takes absorbed effects out of a job's columns, so that an ordinary fit of the rest is right."""
