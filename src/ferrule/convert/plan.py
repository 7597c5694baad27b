"""Choosing each tensor's type. All that can be refused without reading weights is refused here."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ferrule.base.errors import Error
from ferrule.convert.importance import Importance
from ferrule.convert.source import FLOAT_TYPES, Source, layer_number
from ferrule.formats.encode import can_encode
from ferrule.formats.file_types import FileType
from ferrule.formats.recipes import Role, Site, fitted
from ferrule.formats.tensor_types import TENSOR_TYPES, TensorType
from ferrule.gguf import summary
from ferrule.models.lazy import LazyTensor, Packed

_ROLES = {
    r"^output\.weight": Role.OUTPUT,
    r"^(per_layer_)?token_embd\.weight": Role.EMBEDDING,
    r"attn_(v|kv_b|qkv|qkv_gate)\.weight": Role.VALUE,
    r"attn_k\.weight": Role.KEY,
    r"attn_q\.weight": Role.QUERY,
    r"attn_output\.weight": Role.MERGE,
    r"ffn_up": Role.UP,
    r"ffn_gate": Role.GATE,
    r"ffn_down": Role.DOWN,
}
# Matrices that stay as they are: they are small, steer the model, or are not multiplied as matrices.
_KEPT = re.compile(
    r"""_norm\.weight
    | ffn_gate_inp\. | ffn_router_ | engram_gate\. | indexer\.[kq]_proj\.                  # routers and gates
    | ssm_conv1d | shortconv\.conv\. | conv_dw | conv2d_spatial\. | ^a\.conv1d\.            # short convolutions
    | position_embd | ^token_types\. | attn_rel_b\. | \.rel_pos | sam\.pos_embd             # positions
    | \.patch_(embd|merger) | sam\.(neck\.|net_) | rvq\.codebook | \.code_embd              # images and sound
    | altup | laurel | per_layer_model_proj
    | time_mix_(first|[wvag][0-2]|decay_w[12]|lerp_fused)\.""",
    re.VERBOSE,
)
_FP8 = TENSOR_TYPES["F8_E4M3"]
# The rest hold activations or integers, or lose most small weights without a companion scale tensor.
_WRITABLE = [kind for kind in TENSOR_TYPES.values() if can_encode(kind) and kind.name not in ("NVFP4", "F8_E4M3")]


@dataclass(frozen=True)
class Request:
    file_type: FileType
    overrides: Sequence[tuple[str, TensorType]] = ()  # globs of tensor names; the first match wins
    importance: Importance | None = None
    requantize: bool = False
    calibrated: frozenset[str] = frozenset()  # matrices whose importance is measured while converting

    def __post_init__(self) -> None:
        if self.file_type.rules is None:
            raise Error(f"Ferrule reads {self.file_type} files but does not make them. Try Q4_K_M or Q8_0.")
        for _, kind in self.overrides:
            if kind not in _WRITABLE:
                raise Error(f"Weights cannot be written as {kind}. Choose from {', '.join(map(str, _WRITABLE))}.")


@dataclass(frozen=True)
class Step:
    """What becomes of one tensor."""

    name: str
    shape: tuple[int, ...]
    wanted: TensorType
    type: TensorType  # differs from `wanted` where that does not fit the rows
    copied: bool = False  # byte for byte
    importance: NDArray[np.float32] | None = None  # [matrices, weights a row]
    packed: LazyTensor | None = None  # its bytes, where the checkpoint has it in this type already

    @property
    def nbytes(self) -> int:
        return self.type.row_bytes(math.prod(self.shape))


@dataclass(frozen=True)
class Plan:
    request: Request
    steps: list[Step]
    remarks: list[str]

    @cached_property
    def nbytes(self) -> int:
        return sum(step.nbytes for step in self.steps)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(sum(math.prod(step.shape) for step in self.steps), 1)


def make_plan(source: Source, request: Request) -> Plan:
    sites = _sites(source, bool(request.importance or request.calibrated))
    if not sites:
        raise Error(f"{source.files[0]} holds no weight matrices, so there is nothing to convert.")
    for glob, _ in request.overrides:
        if not any(fnmatchcase(name, glob) for name in sites):
            raise Error(f"No weight matrix matches {glob!r}. It must match a whole name, such as {max(sites)!r}.")
    if request.importance and request.importance.columns.keys().isdisjoint(sites):
        raise Error(f"{request.importance.path} covers none of this model's tensors. It is for another model.")
    steps = [_step(source, request, name, sites.get(name)) for name in source.tensors]
    return Plan(request, steps, _remarks(source, request, steps, sites))


def is_matrix(source: Source, name: str) -> bool:
    shape, stored = source.tensors[name].shape, source.stored.get(name)
    if stored and not (stored.type.quantized or stored.type in (*FLOAT_TYPES, _FP8)):
        return False
    if source.codec_matrices is not None:
        return name in source.codec_matrices
    return name.endswith("weight") and math.prod(shape[:-1]) > 1 and shape[-1] > 0 and not _KEPT.search(name)


def _sites(source: Source, has_importance: bool) -> dict[str, Site]:
    """The matrices that a recipe decides about."""
    roles = {
        name: next((role for pattern, role in _ROLES.items() if re.search(pattern, name)), Role.OTHER)
        for name in source.tensors
        if is_matrix(source, name)
    }
    layer_of = {name: layer_number(name) or 0 for name in roles}
    layers = summary.count(source.metadata, "block_count") or max(layer_of.values(), default=0) + 1
    # In a hybrid only some layers attend, so value matrices are counted among themselves.
    values = sorted((name for name in roles if roles[name] is Role.VALUE), key=lambda name: (layer_of[name], name))
    layer_of |= {name: index for index, name in enumerate(values)}
    query_heads = summary.count(source.metadata, "attention.head_count")
    key_heads = (summary.counts(source.metadata, "attention.head_count_kv") or [query_heads])[0]
    experts = summary.count(source.metadata, "expert_count")
    tied = "output.weight" not in source.tensors
    return {
        name: Site(
            role=Role.OUTPUT if tied and role is Role.EMBEDDING else role,
            row=source.tensors[name].shape[-1],
            layer=layer_of[name],
            layers=len(values) if role is Role.VALUE else layers,
            in_expert="exps." in name,
            experts=experts,
            queries_per_key=query_heads // key_heads if key_heads else 0,
            has_importance=has_importance,
        )
        for name, role in roles.items()
    }


def _step(source: Source, request: Request, name: str, site: Site | None) -> Step:
    tensor, stored = source.tensors[name], source.stored.get(name)
    shape = tensor.shape
    if site:
        overridden = (kind for glob, kind in request.overrides if fnmatchcase(name, glob))
        usual = tensor.type if isinstance(tensor, Packed) else request.file_type.tensor_type(site)
        if usual.quantized and source.codec_matrices and not (source.codec_matrices[name] and site.row % 32 == 0):
            usual = TENSOR_TYPES["F16"]
        wanted = next(overridden, usual)
        kind = fitted(wanted, site.row)
    else:
        wanted = kind = stored.type if stored else TENSOR_TYPES["F32"]
    # Floats go through the encoder even where their type stays, because it refuses NaN and infinity.
    if stored and (stored.type, stored.shape) == (kind, shape) and (kind not in FLOAT_TYPES or not shape):
        return Step(name, shape, wanted, kind, copied=True)
    if isinstance(tensor, Packed) and tensor.type is kind:
        return Step(name, shape, wanted, kind, packed=tensor.stored)
    if not site or not kind.quantized:
        return Step(name, shape, wanted, kind)

    if stored and stored.type not in FLOAT_TYPES and not request.requantize:
        raise Error(
            f"{stored.path} is already quantized ({name!r} is {stored.type}), and quantizing twice loses quality. "
            "Convert the original checkpoint or an F16 file, or pass --requantize."
        )
    if name in request.calibrated:
        return Step(name, shape, wanted, kind)
    importance = _importance(request.importance, name, shape)
    if importance is None and request.file_type.needs_importance(kind) and not _is_table(site):
        given = request.importance
        problem = f"{given.path} has none for it" if given else "add --calibrate, or --imatrix FILE"
        if request.calibrated and not given:
            problem = "calibration does not reach it, so give it another type with --tensor-type"
        raise Error(f"Tensor {name!r} would be {kind}, which is useless without importance data: {problem}.")
    return Step(name, shape, wanted, kind, importance=importance)


def _is_table(site: Site) -> bool:
    """Importance matrices seldom cover these."""
    return site.role in Role.EMBEDDING | Role.OUTPUT


def _importance(given: Importance | None, name: str, shape: tuple[int, ...]) -> NDArray[np.float32] | None:
    if not given or (values := given.columns.get(name)) is None:
        return None
    matrices, row = math.prod(shape[:-2]), shape[-1]
    if values.size != matrices * row:
        raise Error(
            f"{given.path} has {values.size:,} values for {name!r}, which needs {matrices * row:,}. "
            "It is for another model."
        )
    return values.reshape(matrices, row)


def _remarks(source: Source, request: Request, steps: list[Step], sites: dict[str, Site]) -> list[str]:
    fallen = Counter((step.shape[-1], step.wanted, step.type) for step in steps if step.type is not step.wanted)
    remarks = [
        f"{_tensors(count)} fell back from {wanted} to {kind}: rows of {row} do not divide by {wanted.block_size}."
        for (row, wanted, kind), count in fallen.most_common()
    ]
    encoded = (
        step
        for step in steps
        if step.type.quantized and not (step.copied or step.packed) and not _is_table(sites[step.name])
    )
    bare = [step.name for step in encoded if step.importance is None and step.name not in request.calibrated]
    if bare and (request.importance or request.calibrated):
        giver = request.importance.path if request.importance else "The calibration"
        remarks.append(f"{giver} has no data for {_tensors(len(bare))}, such as {bare[0]}.")
    if request.file_type.name == "MXFP4_MOE" and not any(site.in_expert for site in sites.values()):
        remarks.append("MXFP4 is for experts, and this model has none, so its matrices are Q8_0.")
    if packed := [step for step in steps if step.packed]:
        remarks.append(f"{_tensors(len(packed))} stayed in {packed[0].type}, exactly as the checkpoint has them.")
    if source.left_out:
        remarks.append(f"{_tensors(source.left_out)} stayed behind: copies, or parts that the codec does not use.")
    return remarks


def _tensors(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count} tensors"
