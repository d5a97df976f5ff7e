"""Products with one matrix, or with the experts that each token chose."""

import operator
from dataclasses import replace

import numpy as np

from refllm.backends.cpu.calls import Kernel
from refllm.backends.cpu.formats.layout import GROUP, Layout
from refllm.backends.cpu.kernels import experts, matmul, rows
from refllm.backends.cpu.kernels.activations import Record, quantize, record_words
from refllm.backends.cpu.ops.base import Launcher, constant, in_parts
from refllm.backends.cpu.simd import CACHE_LINE, LANES
from refllm.backends.cpu.tape import Launch
from refllm.backends.cpu.weights import CpuMatrix, Stack
from refllm.backends.recording import TapeTensor, expect_shape, upper_bound
from refllm.errors import InvalidInputError

ITEMS_PER_THREAD = 4  # with fewer, the last items leave most threads idle
SHORTEST_SHARE = 24  # tokens; each share expands the panel again


class ProductOps(Launcher):
    def matmul(self, x: TapeTensor, weight: CpuMatrix, bias: np.ndarray | None = None) -> TapeTensor:
        (n_out, n_in), tokens, most = weight.shape, x.shape[0], upper_bound(x.shape[0])
        expect_shape(f"a product with {weight.tensor.name or 'a matrix'}", x, (tokens, n_in))
        # A matrix with too few panels for the threads is shared out by tokens as well.
        parts = _divide_up(ITEMS_PER_THREAD * self.threads, weight.stack.n_panels)
        length = SHORTEST_SHARE * max(1, _divide_up(most, parts * SHORTEST_SHARE))
        shares = np.array([(0, first, first + length) for first in range(0, most + 1, length)], np.int32)
        pairs = np.repeat(np.arange(most, dtype=np.int32), 2).reshape(most, 2)
        out = self.new(tokens, n_out)
        self._multiply(
            weight.stack,
            self._prepare(x, weight.stack.layout),
            replace(TapeTensor.holding(shares), shape=(self.derive(tokens, _divide_up, length), 3)),
            self.once(("pairs", tokens), lambda: replace(TapeTensor.holding(pairs), shape=(tokens, 2))),
            None if bias is None else constant("a bias", bias, n_out),
            out,
        )
        return out

    def route(self, scores: TapeTensor, k: int) -> TapeTensor:
        expect_shape("route", scores, (scores.shape[0], scores.width))
        if not 1 <= k <= scores.width:
            raise InvalidInputError(f"{k} experts cannot be chosen from {scores.width}")
        out, taken = self.new(scores.shape[0], 2, k), self.new(*scores.shape, dtype=np.uint8)
        self.launch(Launch(experts.route, (scores, out, taken), scores.shape[0]))
        return out

    def matmul_experts(
        self, x: TapeTensor, weights: Stack, routing: TapeTensor, bias: np.ndarray | None = None
    ) -> TapeTensor:
        (n_experts, n_out, n_in), tokens, k = weights.shape, x.shape[0], routing.shape[-1]
        shared_input, n_rows = len(x.shape) == 2, self.derive(tokens, operator.mul, k)
        expect_shape("a routing", routing, (tokens, 2, k))
        expect_shape("a product with experts", x, (tokens, n_in) if shared_input else (tokens, k, n_in))

        def sort() -> tuple[TapeTensor, TapeTensor]:
            shares = self.new(self.derive(n_rows, min, n_experts), 3, dtype=np.int32)
            pairs, ends = self.new(n_rows, 2, dtype=np.int32), self.new(n_experts, dtype=np.int32)
            self.launch(Launch(experts.sort_by_expert, (routing, shared_input, shares, pairs, ends), 1))
            return shares, pairs

        prepared, out = self._prepare(x, weights.layout), self.new(tokens, k, n_out)
        self._multiply(
            weights,
            prepared,
            *self.once((routing.buffer, shared_input, n_experts), sort),
            None if bias is None else constant("a bias", bias, n_experts, n_out),
            replace(out, shape=(n_rows, n_out)),
        )
        return out

    def mix(self, y: TapeTensor, routing: TapeTensor) -> TapeTensor:
        tokens, k = y.shape[0], routing.shape[-1]
        expect_shape("a routing", routing, (tokens, 2, k))
        expect_shape("mix", y, (tokens, k, y.shape[-1]))
        out = self.new(tokens, y.shape[-1])
        self.launch(Launch(experts.mix, (y, routing, out), tokens))
        return out

    def _multiply(
        self,
        stack: Stack,
        x: TapeTensor,
        shares: TapeTensor,
        pairs: TapeTensor,
        bias: TapeTensor | None,
        out: TapeTensor,
    ) -> None:
        layout, (n_matrices, n_out, n_in) = stack.layout, stack.shape
        bias = replace(bias or constant("", np.empty(0), 0), shape=(n_matrices, n_out if bias else 0))
        operands, panel_bytes = (x, shares, pairs, bias, out), LANES * stack.rows.shape[-1]
        steps: list[tuple[Kernel, tuple]] = []
        if stack.streamed:
            panels = self._scratch(panel_bytes)
            steps.append((matmul.interleave, (layout, TapeTensor.holding(stack.rows), shares, panels, True)))
        else:
            panels = stack.panels
        expanded = self._scratch(0 if layout.is_float else n_in // GROUP * layout.expanded.block_bytes)
        steps.append((matmul.multiply, (layout, panels, stack.streamed, expanded, *operands)))
        fewest = layout.most_without_expanding + 1
        source = (panels, stack.streamed) if layout.is_float else (expanded, True)
        steps.append((matmul.multiply_many, (layout.expanded, *source, panels, fewest, *operands)))
        name = f"matmul {stack.tensor.name.removesuffix('.weight').rpartition('.')[2]} {layout.name}"
        items = shares.shape[0], stack.n_panels
        *first, last = (Launch(*step, *items, i > 0, name, panel_bytes) for i, step in enumerate(steps))
        self.launch(*first, replace(last, needed=self.derive(pairs.shape[0], operator.floordiv, fewest)))

    def _scratch(self, nbytes: int) -> TapeTensor:
        """A panel for each thread."""
        return self.new(1, self.threads, nbytes, dtype=np.uint8)

    def _prepare(self, x: TapeTensor, layout: Layout) -> TapeTensor:
        """Activations as products read them. Rows are padded, or a tile's would fight over one cache set."""
        tokens, parts, width = (x := in_parts(x)).shape

        form = None if layout.is_float else Record(layout.stride, layout.group_size, layout.has_offset)

        def make() -> TapeTensor:
            if form is None:
                out = self.new(tokens, parts, width + LANES)
                self.launch(Launch(rows.columns, (x, 0, out), tokens))
            else:
                words = width // GROUP * record_words(form.group_size)
                out = self.new(tokens, parts, words + CACHE_LINE // 4, dtype=np.int32)
                self.launch(Launch(quantize, (form, layout.dot_zero, x, out), tokens))
            return replace(out, shape=(self.derive(tokens, operator.mul, parts), out.shape[-1]))

        return self.once((x.buffer, width, form, layout.dot_zero), make)


def _divide_up(size: int, by: int) -> int:
    return -(-size // by)
