// The ops of Gemma's layers: a norm on each branch's way into the residual, per-layer inputs, and the cap.
#include "../gemma.h"

#include "matmul.h"

OP(add_normed, AddNormed) {
  each_row(pool, count_of(a.rows), [&](i64 row) {
    float *addition = a.addition + row * a.width, *residual = a.residual + row * a.width,
          eps = a.addition_eps;
    if (a.second) {
      const float* other = a.second + row * a.width;
      float first = inverse_rms(addition, a.width, eps), second = inverse_rms(other, a.width, eps);
      for (int i = 0; i < a.width; i++)
        addition[i] = addition[i] * first * a.inner_norm[0][i] + other[i] * second * a.inner_norm[1][i];
      eps = a.eps;
    }
    float scale = inverse_rms(addition, a.width, eps);
    for (int i = 0; i < a.width; i++) residual[i] = (residual[i] + addition[i] * scale * a.norm[i]) * a.scale;
    scale = inverse_rms(residual, a.width, a.eps);
    for (int next = 0; next < a.nexts; next++)
      scale_into(residual, scale, a.next_norm[next], a.width, a.next[next] + row * a.width);
  });
}

OP(layer_input, LayerInput) {
  each_row(pool, count_of(a.rows), [&](int row) {
    for (int column = 0; column < a.width; column++) gate_layer_input(a, row, column, Sigmoid{});
  });
}

OP(limit_logits, LimitLogits) {
  pool.each(count_of(a.rows), [&](int row) {
    const LimitLogits own = a;  // which no logit can alias, so that the loop is vectorised
    for (int token = 0; token < own.vocabulary; token++) limit_logit(own, row, token, Sigmoid{});
  });
}
