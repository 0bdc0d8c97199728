"""The `cpu` back end: kernels for x86, with which a pass over several rows costs little more than a pass over one."""
