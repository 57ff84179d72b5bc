"""Where samples and findings are shown: TensorBoard, pictures and the console."""
