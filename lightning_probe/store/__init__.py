"""What a probe records, as plain values, and its stored form. Nothing here imports torch."""
