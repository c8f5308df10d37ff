"""A Triton plugin must have a compiler. This one takes no target, which leaves sm_90 to NVIDIA's."""

from triton.backends.nvidia import compiler as nvidia


class NoCompiler(nvidia.CUDABackend):
    @staticmethod
    def supports_target(target):
        return False
