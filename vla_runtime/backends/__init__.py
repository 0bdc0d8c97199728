"""The operations of a transformer, three times over: in plain torch, in kernels for x86 CPUs, and for CUDA."""
