// The ops of Gemma's layers: a norm on each branch's way into the residual, per-layer inputs, and the cap.
#include "../gemma.h"

#include "math.h"

// A block per row. A thread reads back only what it wrote itself.
KERNEL(PLAIN_THREADS) add_normed(AddNormed a) {
  prefetch_arguments(a);
  // No cache has kept the weights since the last token, and one block would wait long for them.
  auto prefetch = [&](const float* weights) LAMBDA {
    if (weights && thread_index() == 0) prefetch_cells(weights, a.width / 4);
  };
  prefetch(a.inner_norm[0]), prefetch(a.inner_norm[1]), prefetch(a.norm);
  UNROLL for (int next = 0; next < MAX_NEXT_NORMS; next++)
    prefetch(a.next_norm[next]);
  await_earlier_kernels();
  i64 at = (i64)block_x() * a.width;
  float *addition = a.addition + at, *residual = a.residual + at, eps = a.addition_eps;
  auto fours = [](const float* values) LAMBDA { return (float4*)values; };
  auto each = [&](auto work) LAMBDA {
    _Pragma("unroll 4") for (int i = thread_index(); i < a.width / 4; i += PLAIN_THREADS) work(i);
  };
  if (a.second) {
    float first = block_inverse_rms(addition, a.width, eps),
          second = block_inverse_rms(a.second + at, a.width, eps);
    each([&](int i) LAMBDA {
      fours(addition)[i] = fours(addition)[i] * first * fours(a.inner_norm[0])[i] +
                           fours(a.second + at)[i] * second * fours(a.inner_norm[1])[i];
    });
    eps = a.eps;
  }
  float scale = block_inverse_rms(addition, a.width, eps);
  each([&](int i) LAMBDA {
    fours(residual)[i] = (fours(residual)[i] + fours(addition)[i] * scale * fours(a.norm)[i]) * a.scale;
  });
  if (!a.nexts) return;
  scale = block_inverse_rms(residual, a.width, a.eps);
  UNROLL for (int next = 0; next < MAX_NEXT_NORMS; next++) {
    if (next < a.nexts) write_normed(residual, scale, a.next_norm[next], a.width, a.next[next] + at);
  }
}

// Grid: runs of columns, by rows.
KERNEL(PLAIN_THREADS) layer_input(LayerInput a) {
  await_earlier_kernels();
  int column = block_x() * PLAIN_THREADS + thread_index();
  if (column < a.width) gate_layer_input(a, block_y(), column, Sigmoid{});
}

// Grid: runs of tokens, by rows.
KERNEL(PLAIN_THREADS) limit_logits(LimitLogits a) {
  await_earlier_kernels();
  int token = block_x() * PLAIN_THREADS + thread_index();
  if (token < a.vocabulary) limit_logit(a, block_y(), token, Sigmoid{});
}
