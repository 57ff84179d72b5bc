"""Shows stored runs: as a TensorBoard tab, as one HTML file and in a notebook. Nothing here imports torch."""
