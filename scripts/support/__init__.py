"""What the benchmarks and the checks share. Their entry points put scripts/ on PYTHONPATH."""
