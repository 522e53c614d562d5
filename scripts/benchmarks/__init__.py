"""What scripts/benchmark times."""
