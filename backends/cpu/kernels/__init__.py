"""The kernels. Each does one item of an op, such as one token or one panel, on whichever thread takes it."""
