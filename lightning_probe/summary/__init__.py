"""The mergeable summary of a tensor, its kernels, and the merge across ranks."""
