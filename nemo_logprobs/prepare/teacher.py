"""Validates a divergence's own arguments, and takes this rank's part of the teacher's."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from ..distributed.dtensor import Layout, is_dtensor
from ..kernels.divergence import KINDS
from ..ops.autograd import readable
from ..ops.call import Head, Teacher
from ..sampling import MAX_VOCAB
from .head import describe_head, gather_head, local_head, validate_head
from .validation import require_choice, require_logits

MIN_BETA = 1e-30  # so that it is an ordinary float32


def gather_teacher(teacher: Teacher) -> Teacher:
    """As `gather_head`: call it before anything that may raise."""
    if teacher.head is None or not is_dtensor(teacher.logits):
        return teacher
    return teacher._replace(head=gather_head(teacher.head, Layout(teacher.logits)))


def local_teacher(
    teacher: Teacher, student: Tensor, layout: Layout | None, vocab_size: int | None
) -> Teacher:
    """`student` is the student's logits as they were given."""
    require_choice("kind", teacher.kind, KINDS)
    beta, logits, head = teacher.beta, teacher.logits, teacher.head
    if not isinstance(beta, numbers.Real) or not MIN_BETA <= float(beta) < 1:
        raise ValueError(
            f"beta is {beta!r}. It must be a number in (0, 1), and at least {MIN_BETA}. For the JSD's "
            "limits at 0 and 1, pass kind='forward_kl' or 'reverse_kl'."
        )
    if head is None:
        require_logits("teacher_logits", logits)
    else:
        try:
            validate_head(head)
        except ValueError as error:
            raise ValueError(f"In the teacher's head: {error}") from None
    _require_alike(student, logits, vocab_size)
    with torch.no_grad():
        logits = _constant(logits.to_local() if layout else logits)
        if head is not None:
            hidden, weight, bias, *options = local_head(head, layout)
            head = Head(
                _constant(hidden), _constant(weight), None if bias is None else _constant(bias), *options
            )
    return Teacher(logits, head, teacher.kind, float(beta))


def _constant(tensor: Tensor) -> Tensor:
    """Detached, and fit to be saved for backward.

    Autograd refuses to save a tensor that was made in inference mode, as a teacher's often are. A clone would
    double its memory, so an ordinary tensor is put on the same storage.
    """
    if torch.compiler.is_compiling():
        return tensor.detach()
    tensor = readable(tensor).detach()
    if not tensor.is_inference():
        return tensor
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return tensor.new_empty(0).set_(tensor.untyped_storage(), *place)


def _require_alike(student: Any, teacher: Any, vocab_size: int | None) -> None:
    if _placement(student) != _placement(teacher):
        raise ValueError(
            f"The student's logits are {_placement(student)}, and the teacher's {_placement(teacher)}. "
            "Each rank must hold the same rows and tokens of both, on one device. Shard the two alike."
        )
    if student.shape[:-1] != teacher.shape[:-1]:
        raise ValueError(
            f"The student has rows of the shape {tuple(student.shape[:-1])}, and the teacher "
            f"{tuple(teacher.shape[:-1])}. Give both the same positions."
        )
    if student.shape[-1] != teacher.shape[-1] and vocab_size is None:
        raise ValueError(
            f"The student has {student.shape[-1]:,} tokens here, and the teacher {teacher.shape[-1]:,}. "
            "They need one vocabulary, sharded alike. If only their padding differs, pass vocab_size."
        )


def require_aligned(start: int, width: int, teacher_width: int, vocab_size: int | None) -> None:
    """One rank's two shards may differ in width only by their padding, or later shards wouldn't line up."""
    if width != teacher_width and start + min(width, teacher_width) < (vocab_size or MAX_VOCAB):
        raise ValueError(
            f"The shards don't line up: from the id {start:,} on, the student's has {width:,} columns and "
            f"the teacher's {teacher_width:,}, but vocab_size is {vocab_size}. Both must hold every token, "
            "and each rank the same ones. Pad or slice the two to one width before sharding them."
        )


def _placement(logits: Any) -> str:
    if not is_dtensor(logits):
        return f"a plain tensor on {logits.device}"
    placements: Any = logits.placements
    dims = [each.dim % logits.dim() if each.is_shard() else None for each in placements]
    ranks = logits.device_mesh.mesh.tolist()
    kind = "Partial DTensor" if any(each.is_partial() for each in logits.placements) else "DTensor"
    return f"a {logits.device.type} {kind} whose dimensions {dims} are split over the ranks {ranks}"


def describe_teacher(teacher: Teacher) -> str:
    """What the ranks must agree on."""
    head = "" if teacher.head is None else f", head={describe_head(teacher.head)}"
    return f"(kind={teacher.kind}, beta={teacher.beta}, dtype={teacher.logits.dtype}{head})"
