"""Private attributes of torch."""
