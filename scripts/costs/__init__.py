"""The parts of scripts/cost_model.py: the Triton kernels' work, counted without a GPU."""
