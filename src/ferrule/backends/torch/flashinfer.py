"""Attention by FlashInfer, for causal steps that run without a graph.

Its wrappers fix the number of sequences in a graph, while our graphs fix only the rows.
"""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ferrule.backends.torch.batch import Batch, Int32Array, Span
from ferrule.backends.torch.cache import Layer
from ferrule.backends.torch.kernel_set import Kernel, KernelSet
from ferrule.planning.gpu import FLASHINFER_BYTES
from ferrule.program.ops import Program
from ferrule.protocol.plan import KvLayout

logger = logging.getLogger("ferrule")

HEAD_DIMS = (64, 128, 256)


class Kind(NamedTuple):
    """What one of FlashInfer's plans fixes. Layers that agree in these share a wrapper."""

    cache_group: int
    scale: float
    window: int
    heads: int
    kv_heads: int
    dim: int


def use_flashinfer(
    kernels: KernelSet, program: Program, kv: KvLayout, pages: Int32Array, place: torch.device
) -> None:
    """Leaves Triton's attention in the kernel set, and says why, if FlashInfer cannot serve."""
    fits = all(op.k.head_dim == op.out.head_dim in HEAD_DIMS for op in program.attentions)
    if not all(op.v for op in program.attentions):
        obstacle = "it does not serve latent attention here"
    elif kv.element not in ("bfloat16", "float16") or not fits:
        obstacle = "it needs a 16-bit KV cache, and heads of 64, 128 or 256"
    else:
        try:
            from flashinfer import BatchPrefillWithPagedKVCacheWrapper as Wrapper
        except ImportError:
            obstacle = "it is not installed (pip install flashinfer-python)"
        else:
            workspace = torch.zeros(FLASHINFER_BYTES, dtype=torch.uint8, device=place)
            groups = {op.layer: kv.places[op.layer].group for op in program.attentions}
            kinds = {
                Kind(groups[op.layer], op.scale, op.window, op.q.heads, op.k.heads, op.k.head_dim)
                for op in program.attentions
            }
            planned = {kind: Planned(Wrapper(workspace, kv_layout="HND")) for kind in kinds}
            kernels.attend = FlashInfer(planned, pages, kernels.attend)
            return
    logger.warning("Ignoring --attention-backend flashinfer: %s. Using triton.", obstacle)
    kernels.attention_backend = "triton"


@dataclass
class Planned:
    wrapper: Any
    batch: Batch | None = None  # the one that it was last planned for


@dataclass(frozen=True)
class FlashInfer:
    planned: dict[Kind, Planned]
    pages: Int32Array  # the host's copy of the page tables
    otherwise: Kernel

    def __call__(
        self,
        out: Tensor,
        q: Tensor,
        scale: float,
        window: int,
        skips_first: bool,
        layer: Layer,
        batch: Batch,
    ) -> None:
        if not batch.spans or batch.shape.nodes or skips_first:
            self.otherwise(out, q, scale, window, skips_first, layer, batch)
            return
        _, kv_heads, page_size, dim = layer.keys.shape
        kind = Kind(layer.group, scale, window, q.shape[1], kv_heads, dim)
        planned = self.planned[kind]
        if planned.batch is not batch:
            planned.wrapper.plan(
                *self._tables(batch.spans, kind, page_size),
                num_qo_heads=q.shape[1],
                num_kv_heads=kv_heads,
                head_dim_qk=dim,
                page_size=page_size,
                causal=True,
                sm_scale=scale,
                window_left=window - 1,  # it leaves out the row's own position; -1 is all
                q_data_type=q.dtype,
                kv_data_type=layer.keys.dtype,
            )
            planned.batch = batch
        planned.wrapper.run(q, (layer.keys, layer.values), out=out)

    def _tables(self, spans: list[Span], kind: Kind, page_size: int) -> list[Tensor]:
        """On the host, where planning reads them: row offsets, page offsets, pages, last fills.

        Pages behind the window are left out. Its masks count from a sequence's end, so they hold.
        """
        lengths = np.array([span.start + span.rows for span in spans])
        pages = [
            self.pages[
                span.req_index, kind.cache_group, span.first_page(kind.window, page_size) : end
            ]
            for span, end in zip(spans, -(-lengths // page_size), strict=True)
        ]
        tables = (
            np.cumsum([0, *(span.rows for span in spans)]),
            np.cumsum([0, *map(len, pages)]),
            np.concatenate(pages),
            (lengths - 1) % page_size + 1,
        )
        return [torch.from_numpy(table.astype(np.int32)) for table in tables]
