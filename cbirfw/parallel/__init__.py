"""Parallel execution on threads, processes or a Dask cluster, and JIT compilation."""
