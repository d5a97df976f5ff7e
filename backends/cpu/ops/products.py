"""Products with one matrix, or with the experts that each token chose. Both are a grouped GEMM."""

import operator
from dataclasses import replace
from functools import partial

import numpy as np

from refllm.backends.cpu.executable import Launch
from refllm.backends.cpu.formats.layout import GROUP, CpuLayout
from refllm.backends.cpu.kernels import experts, lookup, matmul, repack, rows
from refllm.backends.cpu.kernels.activations import Int8Format, quantize
from refllm.backends.cpu.ops.base import CpuLauncher, in_parts
from refllm.backends.cpu.simd import CACHE_LINE, LANES
from refllm.backends.cpu.weights import CpuMatrix
from refllm.backends.recording import TapeTensor, ceil_div, round_up, upper_bound
from refllm.backends.router import Router

ITEMS_PER_THREAD = 4  # with fewer, the last items leave most threads idle
MIN_GEMM_TOKENS = 24  # each GEMM expands the panel again, which must pay off


class ProductKernels(CpuLauncher):
    def matmul(self, out: TapeTensor, x: TapeTensor, weight: CpuMatrix, bias: TapeTensor | None) -> None:
        tokens = x.shape[0]
        most = upper_bound(tokens)
        # If the matrix has too few panels to keep the threads busy, the tokens are cut into several GEMMs.
        n_gemms = ceil_div(ITEMS_PER_THREAD * self.threads, weight.n_panels)
        length = round_up(max(1, ceil_div(most, n_gemms)), MIN_GEMM_TOKENS)
        table = np.array([(0, first, first + length) for first in range(0, most + 1, length)], np.int32)
        gemms = replace(TapeTensor.holding(table), shape=(self.derive(tokens, ceil_div, length), 3))

        def identity() -> TapeTensor:
            row_map = np.repeat(np.arange(most, dtype=np.int32), 2)
            return replace(TapeTensor.holding(row_map), shape=(tokens, 2))

        x = self._prepare(x, weight.layout)
        self._grouped_gemm(out, x, weight, bias, gemms, self.ops.once(("row map", tokens), identity))

    def route(self, out: TapeTensor, scores: TapeTensor) -> None:
        self.by_token(experts.route, scores, out, self.ops.new(*scores.shape, dtype=np.uint8))

    def route_by(self, out: TapeTensor, scores: TapeTensor, router: Router, bias: TapeTensor | None) -> None:
        settings = (
            router.sigmoid,
            router.normalize,
            float(router.scale),
            router.n_groups,
            router.n_groups_used,
        )
        scratch = self.ops.new(scores.shape[0], 3, scores.width)
        self.by_token(experts.route_by, scores, bias or _NO_BIAS, *settings, out, scratch)

    def matmul_experts(
        self, out: TapeTensor, x: TapeTensor, weights: CpuMatrix, routing: TapeTensor, bias: TapeTensor | None
    ) -> None:
        tokens, k, n_out = out.shape
        n_rows = self.derive(tokens, operator.mul, k)
        n_experts = weights.shape[0]
        shared_input = len(x.shape) == 2

        def sort() -> tuple[TapeTensor, TapeTensor]:
            gemms = self.ops.new(self.derive(n_rows, min, n_experts), 3, dtype=np.int32)
            row_map = self.ops.new(n_rows, 2, dtype=np.int32)
            ends = self.ops.new(n_experts, dtype=np.int32)
            self.ops.launch(Launch(experts.sort_by_expert, (routing, shared_input, gemms, row_map, ends), 1))
            return gemms, row_map

        x = self._prepare(x, weights.layout)
        gemms, row_map = self.ops.once((routing.buffer, shared_input, n_experts), sort)
        if not weights.streamed:
            self.ops.launch(weights.repacking(gemms, weights.panels))
        self._grouped_gemm(replace(out, shape=(n_rows, n_out)), x, weights, bias, gemms, row_map)

    def scale_experts(self, out: TapeTensor, y: TapeTensor, routing: TapeTensor, scales: TapeTensor) -> None:
        self.by_token(experts.scale_experts, y, routing, scales, out)

    def mix(self, out: TapeTensor, y: TapeTensor, routing: TapeTensor) -> None:
        self.by_token(experts.mix, y, routing, out)

    def _grouped_gemm(
        self,
        out: TapeTensor,
        x: TapeTensor,
        weight: CpuMatrix,
        bias: TapeTensor | None,
        gemms: TapeTensor,
        row_map: TapeTensor,
    ) -> None:
        """A chain of up to three kernels. A work item is one panel of one GEMM: see `kernels/matmul.py`."""
        layout = weight.layout
        n_matrices, n_out = weight.sources.shape[0], weight.shape[-2]
        bias = replace(bias or _NO_BIAS, shape=(n_matrices, n_out if bias else 0))
        operands = x, gemms, row_map, bias, out
        name = f"matmul {weight.tensor.name.removesuffix('.weight').rpartition('.')[2]} {layout.name}"
        launch = partial(Launch, rows=gemms.shape[0], parts=weight.n_panels, name=name)
        chain = []

        # 1. A matrix that is streamed from its file is repacked, a panel at a time, into scratch memory.
        n_blocks = weight.n_blocks
        panel_bytes = weight.panel_bytes
        panels = self._scratch(layout, n_blocks) if weight.streamed else weight.panels
        if weight.streamed:
            chain.append(launch(repack.interleave, (layout, weight.sources, n_out, n_blocks, gemms, panels)))

        # 2. The product for a few tokens. For many, this only expands a quantized panel into scratch memory.
        n_groups = 0 if layout.is_float else weight.shape[-1] // GROUP
        expanded = self._scratch(layout.expanded, n_groups)
        if layout.uses_tables:
            tables = self.ops.once((x.buffer, "tables"), partial(self._tabulate, x, layout, n_groups))
            chain.append(launch(lookup.multiply, (layout, panels, tables, expanded, n_blocks, *operands)))
        else:
            arguments: tuple = layout, panels, weight.streamed, expanded, n_blocks, *operands
            chain.append(launch(matmul.multiply, arguments, chained=weight.streamed))

        # 3. The product for many tokens, which is skipped if the whole batch has too few.
        min_tokens = 1 if layout.uses_tables else layout.max_tokens_packed + 1
        min_batch = lookup.MAX_TOKENS + 1 if layout.uses_tables else min_tokens
        unpacked, in_scratch = (panels, weight.streamed) if layout.is_float else (expanded, True)
        n_unpacked = weight.shape[-1] // layout.expanded.block_size
        arguments = layout.expanded, unpacked, in_scratch, panels, min_tokens, n_unpacked, *operands
        needed = self.derive(row_map.shape[0], operator.floordiv, min_batch)
        last = launch(matmul.multiply_many, arguments, chained=True, needed=needed, item_bytes=panel_bytes)
        self.ops.launch(*chain, last)

    def _tabulate(self, x: TapeTensor, layout: CpuLayout, n_groups: int) -> TapeTensor:
        tables = self.ops.new(lookup.MAX_TOKENS, n_groups * lookup.TABLE_BYTES, dtype=np.int8)
        arguments = Int8Format.of(layout), x, tables, self.slices(n_groups)
        self.ops.launch(Launch(lookup.tabulate, arguments, x.shape[0]))
        return tables

    def _scratch(self, layout: CpuLayout, n_blocks: int) -> TapeTensor:
        """A panel for each thread."""
        return self.ops.new(self.threads, *layout.storage(n_blocks), dtype=np.uint8)

    def _prepare(self, x: TapeTensor, layout: CpuLayout) -> TapeTensor:
        """Activations as products read them: int8 for quantized weights, and else float.

        Rows are padded, or those of a tile would compete for one set of the L1 cache.
        """
        x = in_parts(x)
        tokens, parts, width = x.shape
        form = None if layout.is_float else Int8Format.of(layout)

        def make() -> TapeTensor:
            if form is None:
                out = self.ops.new(tokens, parts, width + LANES)
                self.by_token(rows.columns, x, 0, out, self.slices(parts))
            else:
                words = width // GROUP * form.block_words
                out = self.ops.new(tokens, parts, words + CACHE_LINE // 4, dtype=np.int32)
                slices = self.slices(x.width // GROUP)
                self.ops.launch(Launch(quantize, (form, layout.dot_zero, x, out, slices), tokens))
            n_rows = self.derive(tokens, operator.mul, parts) if parts > 1 else tokens
            return replace(out, shape=(n_rows, out.shape[-1]))

        return self.ops.once((x.buffer, width, form, layout.dot_zero), make)


_NO_BIAS = TapeTensor.holding(np.empty(0, np.float32))
