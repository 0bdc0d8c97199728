"""Kernels for x86 CPUs, with which a pass over several rows costs little more than a pass over one."""
