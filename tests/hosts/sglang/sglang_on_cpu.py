"""Runs SGLang's server from its official wheel, on a CPU. Usage: sglang_on_cpu.py FOLDER [its own flags].

Its HTTP routes, scheduler, model, penalties and sampler are untouched. The wheel's compiled kernels need a
GPU, and on a CPU it has torch code for all of them but the hash behind seeded draws, which is replaced here.

Each step is saved as FOLDER/SEED-STEP.pt: the logits before any penalty, and the log of the sum of the
probabilities that it made of them. While FOLDER/round exists the logits are first rounded to bfloat16, so
that they tie as a 16-bit model's do.
"""

import importlib.machinery
import multiprocessing
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch


class Absent:
    """Imports a mock for each package that SGLang imports, but doesn't call for a text model on a CPU."""

    PACKAGES = ("sgl_kernel", "torchvision", "soundfile")

    def find_spec(self, name, *_):
        if name.partition(".")[0] in self.PACKAGES or name.endswith(".exact_gpu_image_preprocess"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def seeded_noise(seeds, positions, ids):
    rows = zip(seeds.tolist(), positions.tolist(), strict=True)
    return torch.from_numpy(
        np.stack([np.random.default_rng(row).integers(2**32, size=len(ids)) for row in rows])
    )


def save_steps(folder):
    from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
    from sglang.srt.sampling.sampling_pipeline import SamplingPipeline

    admit, sample, requests = SamplingParamsPool.admit, SamplingPipeline.sample, {}

    def admitting(self, admitted):
        requests.update((request.rid, request) for request in admitted)
        admit(self, admitted)

    def saving(self, output, batch, **options):
        rows = output.next_token_logits
        if (folder / "round").exists():
            rows.copy_(rows.bfloat16())
        logits = rows.clone()
        tokens = sample(self, output, batch, **options)
        # It leaves its probabilities in the rows, or if it is greedy the logits of its log_softmax.
        probs = rows.log_softmax(1).double().exp() if batch.sampling_info.facts.all_greedy else rows.double()
        for row, request in enumerate(map(requests.get, batch.rids)):
            name = f"{request.sampling_params.sampling_seed}-{len(request.output_ids)}.pt"
            torch.save((logits[row].clone(), probs[row].sum().log().item()), folder / name)
        return tokens

    SamplingParamsPool.admit, SamplingPipeline.sample = admitting, saving


def main(folder, *flags):
    sys.modules["megatron"] = None  # it is installed for other tests, and slow to import
    importlib.import_module("transformers.modeling_utils")  # first, or it would take the mocks for packages
    sys.meta_path.insert(0, Absent())
    from sglang.srt import models
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.environ import envs
    from sglang.srt.layers import sampler
    from sglang.srt.server_args import prepare_server_args

    sampler.murmur_hash32 = seeded_noise
    save_steps(Path(folder))
    # Two savings of time: import only one architecture, and fork its processes, so that they import nothing.
    others = [module.name for module in pkgutil.iter_modules(models.__path__) if module.name != "llama"]
    envs.SGLANG_DISABLED_MODEL_ARCHS.set(",".join(others))
    multiprocessing.set_start_method("fork")
    with mock.patch("multiprocessing.set_start_method"):
        launch_server(prepare_server_args(flags))


if __name__ == "__main__":
    main(*sys.argv[1:])
