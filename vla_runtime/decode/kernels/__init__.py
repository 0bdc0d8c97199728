"""Matrix products for x86 CPUs that cost about the same for one row as for several."""
