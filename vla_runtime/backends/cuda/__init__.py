"""The `cuda` back end: cuBLAS for the products, Triton for the rest, and a CUDA graph for each shape of batch."""
