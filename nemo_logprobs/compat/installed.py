"""What is installed beside a trainer."""

from __future__ import annotations

import importlib.metadata


def vllm_version() -> str | None:
    """It decides whether top-k keeps ties. None where vLLM runs only on other machines."""
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None
