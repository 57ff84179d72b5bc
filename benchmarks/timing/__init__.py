"""The parts of the speed benchmark: what is trained, who watches it, and how that is timed."""
