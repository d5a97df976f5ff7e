"""The kernels. Each call does one work item of an op, such as one token or one panel, on any thread."""
