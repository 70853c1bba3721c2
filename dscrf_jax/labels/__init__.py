"""What labels mean: span schemes, spelling, integer encoding, transition constraints and span-end states."""
