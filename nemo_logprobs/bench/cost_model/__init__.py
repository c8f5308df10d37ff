"""`bench --cost-model`: the Triton kernels' work, counted without a GPU."""
