"""Rolling, expanding and exponentially weighted regressions."""
