"""Arrays in, arrays out: runs the kernels on threads."""
