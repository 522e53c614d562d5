"""What the scripts named *-check run: the checks that need more than the tests may ask for."""
