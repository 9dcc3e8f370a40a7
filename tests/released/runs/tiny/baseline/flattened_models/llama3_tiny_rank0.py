"""One rank's forward and backward of llama3_tiny on cpu, as ATen ops.

step(weights, batch, grad_loss, groups) returns (loss, grads).
weights: this rank's parameters and buffers by name. batch: the batch's tensors by name.
grad_loss: the loss's own gradient, a scalar tensor. groups: process groups by mesh axis.
grads: this rank's gradients by parameter name.
A comment gives each value's dtype and shape on rank 0, and its strides unless it is contiguous.
"""

import torch

# Rank constants: the only lines that differ between ranks. Do not edit.
FORMAT = 1
RANK = 0
# End of rank constants.

aten = torch.ops.aten


def before_layers_forward(weights, batch):
    tok_embeddings_weight = weights["tok_embeddings.weight"]  # f32[512, 64]
    input_0 = batch["0"]  # i64[2, 64]
    embedding = aten.embedding.default(tok_embeddings_weight, input_0)  # f32[2, 64, 64]
    return embedding


def layers_forward(weights, layer, saved, x):
    # x: f32[2, 64, 64]
    pow_1 = aten.pow.Tensor_Scalar(x, 2)  # f32[2, 64, 64]
    mean = aten.mean.dim(pow_1, [2], True); del pow_1  # f32[2, 64, 1]
    add = aten.add_.Scalar(mean, 9.999999747378752e-06); del mean  # f32[2, 64, 1]
    rsqrt = aten.rsqrt.default(add); del add  # f32[2, 64, 1]
    mul = aten.mul.Tensor(x, rsqrt)  # f32[2, 64, 64]
    attention_norm_weight = weights[layer + "attention_norm.weight"]  # f32[64]
    mul_1 = aten.mul.Tensor(mul, attention_norm_weight)  # f32[2, 64, 64]
    view = aten.view.default(mul_1, [128, 64])  # f32[128, 64]
    attention_wq_weight = weights[layer + "attention.wq.weight"]  # f32[64, 64]
    attention_wq_weight_t = aten.t.default(attention_wq_weight)  # f32[64, 64] strides [1, 64]
    mm = aten.mm.default(view, attention_wq_weight_t)  # f32[128, 64]
    unsafe_view = aten._unsafe_view.default(mm, [2, 64, 64]); del mm  # f32[2, 64, 64]
    view_1 = aten.view.default(unsafe_view, [2, 64, -1, 16]); del unsafe_view  # f32[2, 64, 4, 16]
    view_2 = aten.view.default(mul_1, [128, 64])  # f32[128, 64]
    attention_wk_weight = weights[layer + "attention.wk.weight"]  # f32[32, 64]
    attention_wk_weight_t = aten.t.default(attention_wk_weight)  # f32[64, 32] strides [1, 64]
    mm_1 = aten.mm.default(view_2, attention_wk_weight_t)  # f32[128, 32]
    unsafe_view_1 = aten._unsafe_view.default(mm_1, [2, 64, 32]); del mm_1  # f32[2, 64, 32]
    view_3 = aten.view.default(unsafe_view_1, [2, 64, -1, 16]); del unsafe_view_1  # f32[2, 64, 2, 16]
    view_4 = aten.view.default(mul_1, [128, 64]); del mul_1  # f32[128, 64]
    attention_wv_weight = weights[layer + "attention.wv.weight"]  # f32[32, 64]
    attention_wv_weight_t = aten.t.default(attention_wv_weight)  # f32[64, 32] strides [1, 64]
    mm_2 = aten.mm.default(view_4, attention_wv_weight_t)  # f32[128, 32]
    unsafe_view_2 = aten._unsafe_view.default(mm_2, [2, 64, 32]); del mm_2  # f32[2, 64, 32]
    view_5 = aten.view.default(unsafe_view_2, [2, 64, -1, 16]); del unsafe_view_2  # f32[2, 64, 2, 16]
    cos = weights["cos"]  # f32[64, 1, 16]
    mul_2 = aten.mul.Tensor(view_1, cos)  # f32[2, 64, 4, 16]
    slice_1 = aten.slice.Tensor(view_1, 3, 8, 9223372036854775807)  # f32[2, 64, 4, 8] strides [4096, 64, 16, 1]
    neg = aten.neg.default(slice_1); del slice_1  # f32[2, 64, 4, 8]
    slice_2 = aten.slice.Tensor(view_1, 3, 0, 8); del view_1  # f32[2, 64, 4, 8] strides [4096, 64, 16, 1]
    cat = aten.cat.default([neg, slice_2], -1); del neg, slice_2  # f32[2, 64, 4, 16]
    sin = weights["sin"]  # f32[64, 1, 16]
    mul_3 = aten.mul.Tensor(cat, sin); del cat  # f32[2, 64, 4, 16]
    add_1 = aten.add.Tensor(mul_2, mul_3); del mul_2, mul_3  # f32[2, 64, 4, 16]
    mul_4 = aten.mul.Tensor(view_3, cos)  # f32[2, 64, 2, 16]
    slice_3 = aten.slice.Tensor(view_3, 3, 8, 9223372036854775807)  # f32[2, 64, 2, 8] strides [2048, 32, 16, 1]
    neg_1 = aten.neg.default(slice_3); del slice_3  # f32[2, 64, 2, 8]
    slice_4 = aten.slice.Tensor(view_3, 3, 0, 8); del view_3  # f32[2, 64, 2, 8] strides [2048, 32, 16, 1]
    cat_1 = aten.cat.default([neg_1, slice_4], -1); del neg_1, slice_4  # f32[2, 64, 2, 16]
    mul_5 = aten.mul.Tensor(cat_1, sin); del cat_1  # f32[2, 64, 2, 16]
    add_2 = aten.add.Tensor(mul_4, mul_5); del mul_4, mul_5  # f32[2, 64, 2, 16]
    transpose = aten.transpose.int(add_1, 1, 2); del add_1  # f32[2, 4, 64, 16] strides [4096, 16, 64, 1]
    transpose_1 = aten.transpose.int(add_2, 1, 2); del add_2  # f32[2, 2, 64, 16] strides [2048, 16, 32, 1]
    transpose_2 = aten.transpose.int(view_5, 1, 2); del view_5  # f32[2, 2, 64, 16] strides [2048, 16, 32, 1]
    flash_attention_output, flash_attention_logsumexp = aten._scaled_dot_product_flash_attention_for_cpu.default(transpose, transpose_1, transpose_2, 0.0, True)  # f32[2, 4, 64, 16] strides [4096, 16, 64, 1], f32[2, 4, 64] strides [256, 1, 4]
    transpose_3 = aten.transpose.int(flash_attention_output, 1, 2)  # f32[2, 64, 4, 16]
    view_6 = aten.view.default(transpose_3, [2, 64, -1]); del transpose_3  # f32[2, 64, 64]
    view_7 = aten.view.default(view_6, [128, 64]); del view_6  # f32[128, 64]
    attention_wo_weight = weights[layer + "attention.wo.weight"]  # f32[64, 64]
    attention_wo_weight_t = aten.t.default(attention_wo_weight)  # f32[64, 64] strides [1, 64]
    mm_3 = aten.mm.default(view_7, attention_wo_weight_t)  # f32[128, 64]
    unsafe_view_3 = aten._unsafe_view.default(mm_3, [2, 64, 64]); del mm_3  # f32[2, 64, 64]
    add_3 = aten.add.Tensor(x, unsafe_view_3); del unsafe_view_3  # f32[2, 64, 64]
    pow_2 = aten.pow.Tensor_Scalar(add_3, 2)  # f32[2, 64, 64]
    mean_1 = aten.mean.dim(pow_2, [2], True); del pow_2  # f32[2, 64, 1]
    add_4 = aten.add_.Scalar(mean_1, 9.999999747378752e-06); del mean_1  # f32[2, 64, 1]
    rsqrt_1 = aten.rsqrt.default(add_4); del add_4  # f32[2, 64, 1]
    mul_6 = aten.mul.Tensor(add_3, rsqrt_1)  # f32[2, 64, 64]
    ffn_norm_weight = weights[layer + "ffn_norm.weight"]  # f32[64]
    mul_7 = aten.mul.Tensor(mul_6, ffn_norm_weight)  # f32[2, 64, 64]
    view_8 = aten.view.default(mul_7, [128, 64])  # f32[128, 64]
    feed_forward_w1_weight = weights[layer + "feed_forward.w1.weight"]  # f32[192, 64]
    feed_forward_w1_weight_t = aten.t.default(feed_forward_w1_weight)  # f32[64, 192] strides [1, 64]
    mm_4 = aten.mm.default(view_8, feed_forward_w1_weight_t)  # f32[128, 192]
    unsafe_view_4 = aten._unsafe_view.default(mm_4, [2, 64, 192]); del mm_4  # f32[2, 64, 192]
    silu = aten.silu.default(unsafe_view_4)  # f32[2, 64, 192]
    view_9 = aten.view.default(mul_7, [128, 64]); del mul_7  # f32[128, 64]
    feed_forward_w3_weight = weights[layer + "feed_forward.w3.weight"]  # f32[192, 64]
    feed_forward_w3_weight_t = aten.t.default(feed_forward_w3_weight)  # f32[64, 192] strides [1, 64]
    mm_5 = aten.mm.default(view_9, feed_forward_w3_weight_t)  # f32[128, 192]
    unsafe_view_5 = aten._unsafe_view.default(mm_5, [2, 64, 192]); del mm_5  # f32[2, 64, 192]
    mul_8 = aten.mul.Tensor(silu, unsafe_view_5)  # f32[2, 64, 192]
    view_10 = aten.view.default(mul_8, [128, 192]); del mul_8  # f32[128, 192]
    feed_forward_w2_weight = weights[layer + "feed_forward.w2.weight"]  # f32[64, 192]
    feed_forward_w2_weight_t = aten.t.default(feed_forward_w2_weight)  # f32[192, 64] strides [1, 192]
    mm_6 = aten.mm.default(view_10, feed_forward_w2_weight_t)  # f32[128, 64]
    unsafe_view_6 = aten._unsafe_view.default(mm_6, [2, 64, 64]); del mm_6  # f32[2, 64, 64]
    add_5 = aten.add.Tensor(add_3, unsafe_view_6); del unsafe_view_6  # f32[2, 64, 64]
    saved[layer] = [x, rsqrt, mul, view, view_2, view_4, transpose, transpose_1, transpose_2, flash_attention_output, flash_attention_logsumexp, view_7, add_3, rsqrt_1, mul_6, view_8, unsafe_view_4, silu, view_9, unsafe_view_5, view_10]
    return add_5


def after_layers_forward(weights, batch, saved, x):
    # x: f32[2, 64, 64]
    pow_1 = aten.pow.Tensor_Scalar(x, 2)  # f32[2, 64, 64]
    mean = aten.mean.dim(pow_1, [2], True); del pow_1  # f32[2, 64, 1]
    add = aten.add_.Scalar(mean, 9.999999747378752e-06); del mean  # f32[2, 64, 1]
    rsqrt = aten.rsqrt.default(add); del add  # f32[2, 64, 1]
    mul = aten.mul.Tensor(x, rsqrt)  # f32[2, 64, 64]
    norm_weight = weights["norm.weight"]  # f32[64]
    mul_1 = aten.mul.Tensor(mul, norm_weight)  # f32[2, 64, 64]
    view = aten.view.default(mul_1, [128, 64]); del mul_1  # f32[128, 64]
    output_weight = weights["output.weight"]  # f32[512, 64]
    output_weight_t = aten.t.default(output_weight)  # f32[64, 512] strides [1, 64]
    mm = aten.mm.default(view, output_weight_t)  # f32[128, 512]
    unsafe_view = aten._unsafe_view.default(mm, [2, 64, 512]); del mm  # f32[2, 64, 512]
    view_1 = aten.view.default(unsafe_view, [128, 512]); del unsafe_view  # f32[128, 512]
    log_softmax = aten._log_softmax.default(view_1, 1, False); del view_1  # f32[128, 512]
    input_1 = batch["1"]  # i64[2, 64]
    input_1_view = aten.view.default(input_1, [128])  # i64[128]
    loss, nll_loss_forward_total_weight = aten.nll_loss_forward.default(log_softmax, input_1_view, None, 1, -100)  # f32[], f32[]
    saved["after_layers"] = [x, rsqrt, mul, view, log_softmax, nll_loss_forward_total_weight]
    return loss


def after_layers_backward(weights, batch, saved, grads, grad_loss):
    # grad_loss: f32[]
    [x, rsqrt, mul, view, log_softmax, nll_loss_forward_total_weight] = saved.pop("after_layers")
    input_1 = batch["1"]  # i64[2, 64]
    input_1_view = aten.view.default(input_1, [128])  # i64[128]
    nll_loss_backward = aten.nll_loss_backward.default(grad_loss, log_softmax, input_1_view, None, 1, -100, nll_loss_forward_total_weight); del nll_loss_forward_total_weight  # f32[128, 512]
    log_softmax_backward_data = aten._log_softmax_backward_data.default(nll_loss_backward, log_softmax, 1, torch.float32); del nll_loss_backward, log_softmax  # f32[128, 512]
    view_1 = aten.view.default(log_softmax_backward_data, [2, 64, 512]); del log_softmax_backward_data  # f32[2, 64, 512]
    view_2 = aten.view.default(view_1, [128, 512]); del view_1  # f32[128, 512]
    t = aten.t.default(view_2)  # f32[512, 128] strides [1, 512]
    mm = aten.mm.default(t, view); del t, view  # f32[512, 64]
    t_1 = aten.t.default(mm); del mm  # f32[64, 512] strides [1, 64]
    output_weight = weights["output.weight"]  # f32[512, 64]
    output_weight_t = aten.t.default(output_weight)  # f32[64, 512] strides [1, 64]
    output_weight_t_t = aten.t.default(output_weight_t)  # f32[512, 64]
    mm_1 = aten.mm.default(view_2, output_weight_t_t); del view_2  # f32[128, 64]
    view_3 = aten.view.default(mm_1, [2, 64, 64]); del mm_1  # f32[2, 64, 64]
    grad_output_weight = aten.t.default(t_1); del t_1  # f32[512, 64]
    grads["output.weight"] = grad_output_weight; del grad_output_weight
    mul_1 = aten.mul.Tensor(view_3, mul); del mul  # f32[2, 64, 64]
    norm_weight = weights["norm.weight"]  # f32[64]
    mul_2 = aten.mul.Tensor(view_3, norm_weight); del view_3  # f32[2, 64, 64]
    sum_1 = aten.sum.dim_IntList(mul_1, [0, 1], True); del mul_1  # f32[1, 1, 64]
    grad_norm_weight = aten.view.default(sum_1, [64]); del sum_1  # f32[64]
    grads["norm.weight"] = grad_norm_weight; del grad_norm_weight
    mul_3 = aten.mul.Tensor(mul_2, x)  # f32[2, 64, 64]
    mul_4 = aten.mul.Tensor(mul_2, rsqrt); del mul_2  # f32[2, 64, 64]
    sum_2 = aten.sum.dim_IntList(mul_3, [2], True); del mul_3  # f32[2, 64, 1]
    pow_1 = aten.pow.Tensor_Scalar(rsqrt, 3); del rsqrt  # f32[2, 64, 1]
    mul_5 = aten.mul.Scalar(sum_2, -0.5); del sum_2  # f32[2, 64, 1]
    mul_6 = aten.mul.Tensor(mul_5, pow_1); del mul_5, pow_1  # f32[2, 64, 1]
    expand = aten.expand.default(mul_6, [2, 64, 64]); del mul_6  # f32[2, 64, 64] strides [64, 1, 0]
    div = aten.div.Scalar(expand, 64); del expand  # f32[2, 64, 64]
    pow_2 = aten.pow.Tensor_Scalar(x, 1.0); del x  # f32[2, 64, 64]
    mul_7 = aten.mul.Scalar(pow_2, 2.0); del pow_2  # f32[2, 64, 64]
    mul_8 = aten.mul.Tensor(div, mul_7); del div, mul_7  # f32[2, 64, 64]
    add = aten.add.Tensor(mul_4, mul_8); del mul_4, mul_8  # f32[2, 64, 64]
    return add


def layers_backward(weights, layer, saved, grads, grad):
    # grad: f32[2, 64, 64]
    [x, rsqrt, mul, view, view_2, view_4, transpose, transpose_1, transpose_2, flash_attention_output, flash_attention_logsumexp, view_7, add_3, rsqrt_1, mul_6, view_8, unsafe_view_4, silu, view_9, unsafe_view_5, view_10] = saved.pop(layer)
    view_1 = aten.view.default(grad, [128, 64])  # f32[128, 64]
    t = aten.t.default(view_1)  # f32[64, 128] strides [1, 64]
    mm = aten.mm.default(t, view_10); del t, view_10  # f32[64, 192]
    t_1 = aten.t.default(mm); del mm  # f32[192, 64] strides [1, 192]
    feed_forward_w2_weight = weights[layer + "feed_forward.w2.weight"]  # f32[64, 192]
    feed_forward_w2_weight_t = aten.t.default(feed_forward_w2_weight)  # f32[192, 64] strides [1, 192]
    feed_forward_w2_weight_t_t = aten.t.default(feed_forward_w2_weight_t)  # f32[64, 192]
    mm_1 = aten.mm.default(view_1, feed_forward_w2_weight_t_t); del view_1  # f32[128, 192]
    view_3 = aten.view.default(mm_1, [2, 64, 192]); del mm_1  # f32[2, 64, 192]
    grad_feed_forward_w2_weight = aten.t.default(t_1); del t_1  # f32[64, 192]
    grads[layer + "feed_forward.w2.weight"] = grad_feed_forward_w2_weight; del grad_feed_forward_w2_weight
    mul_1 = aten.mul.Tensor(view_3, silu); del silu  # f32[2, 64, 192]
    mul_2 = aten.mul.Tensor(view_3, unsafe_view_5); del view_3, unsafe_view_5  # f32[2, 64, 192]
    view_5 = aten.view.default(mul_1, [128, 192]); del mul_1  # f32[128, 192]
    t_2 = aten.t.default(view_5)  # f32[192, 128] strides [1, 192]
    mm_2 = aten.mm.default(t_2, view_9); del t_2, view_9  # f32[192, 64]
    t_3 = aten.t.default(mm_2); del mm_2  # f32[64, 192] strides [1, 64]
    feed_forward_w3_weight = weights[layer + "feed_forward.w3.weight"]  # f32[192, 64]
    feed_forward_w3_weight_t = aten.t.default(feed_forward_w3_weight)  # f32[64, 192] strides [1, 64]
    feed_forward_w3_weight_t_t = aten.t.default(feed_forward_w3_weight_t)  # f32[192, 64]
    mm_3 = aten.mm.default(view_5, feed_forward_w3_weight_t_t); del view_5  # f32[128, 64]
    view_6 = aten.view.default(mm_3, [2, 64, 64]); del mm_3  # f32[2, 64, 64]
    grad_feed_forward_w3_weight = aten.t.default(t_3); del t_3  # f32[192, 64]
    grads[layer + "feed_forward.w3.weight"] = grad_feed_forward_w3_weight; del grad_feed_forward_w3_weight
    silu_backward = aten.silu_backward.default(mul_2, unsafe_view_4); del mul_2, unsafe_view_4  # f32[2, 64, 192]
    view_11 = aten.view.default(silu_backward, [128, 192]); del silu_backward  # f32[128, 192]
    t_4 = aten.t.default(view_11)  # f32[192, 128] strides [1, 192]
    mm_4 = aten.mm.default(t_4, view_8); del t_4, view_8  # f32[192, 64]
    t_5 = aten.t.default(mm_4); del mm_4  # f32[64, 192] strides [1, 64]
    feed_forward_w1_weight = weights[layer + "feed_forward.w1.weight"]  # f32[192, 64]
    feed_forward_w1_weight_t = aten.t.default(feed_forward_w1_weight)  # f32[64, 192] strides [1, 64]
    feed_forward_w1_weight_t_t = aten.t.default(feed_forward_w1_weight_t)  # f32[192, 64]
    mm_5 = aten.mm.default(view_11, feed_forward_w1_weight_t_t); del view_11  # f32[128, 64]
    view_12 = aten.view.default(mm_5, [2, 64, 64]); del mm_5  # f32[2, 64, 64]
    add = aten.add.Tensor(view_6, view_12); del view_6, view_12  # f32[2, 64, 64]
    grad_feed_forward_w1_weight = aten.t.default(t_5); del t_5  # f32[192, 64]
    grads[layer + "feed_forward.w1.weight"] = grad_feed_forward_w1_weight; del grad_feed_forward_w1_weight
    mul_3 = aten.mul.Tensor(add, mul_6); del mul_6  # f32[2, 64, 64]
    ffn_norm_weight = weights[layer + "ffn_norm.weight"]  # f32[64]
    mul_4 = aten.mul.Tensor(add, ffn_norm_weight); del add  # f32[2, 64, 64]
    sum_1 = aten.sum.dim_IntList(mul_3, [0, 1], True); del mul_3  # f32[1, 1, 64]
    grad_ffn_norm_weight = aten.view.default(sum_1, [64]); del sum_1  # f32[64]
    grads[layer + "ffn_norm.weight"] = grad_ffn_norm_weight; del grad_ffn_norm_weight
    mul_5 = aten.mul.Tensor(mul_4, add_3)  # f32[2, 64, 64]
    mul_7 = aten.mul.Tensor(mul_4, rsqrt_1); del mul_4  # f32[2, 64, 64]
    sum_2 = aten.sum.dim_IntList(mul_5, [2], True); del mul_5  # f32[2, 64, 1]
    add_1 = aten.add.Tensor(grad, mul_7); del mul_7  # f32[2, 64, 64]
    pow_1 = aten.pow.Tensor_Scalar(rsqrt_1, 3); del rsqrt_1  # f32[2, 64, 1]
    mul_8 = aten.mul.Scalar(sum_2, -0.5); del sum_2  # f32[2, 64, 1]
    mul_9 = aten.mul.Tensor(mul_8, pow_1); del mul_8, pow_1  # f32[2, 64, 1]
    expand = aten.expand.default(mul_9, [2, 64, 64]); del mul_9  # f32[2, 64, 64] strides [64, 1, 0]
    div = aten.div.Scalar(expand, 64); del expand  # f32[2, 64, 64]
    pow_2 = aten.pow.Tensor_Scalar(add_3, 1.0); del add_3  # f32[2, 64, 64]
    mul_10 = aten.mul.Scalar(pow_2, 2.0); del pow_2  # f32[2, 64, 64]
    mul_11 = aten.mul.Tensor(div, mul_10); del div, mul_10  # f32[2, 64, 64]
    add_2 = aten.add.Tensor(add_1, mul_11); del add_1, mul_11  # f32[2, 64, 64]
    view_13 = aten.view.default(add_2, [128, 64])  # f32[128, 64]
    t_6 = aten.t.default(view_13)  # f32[64, 128] strides [1, 64]
    mm_6 = aten.mm.default(t_6, view_7); del t_6, view_7  # f32[64, 64]
    t_7 = aten.t.default(mm_6); del mm_6  # f32[64, 64] strides [1, 64]
    attention_wo_weight = weights[layer + "attention.wo.weight"]  # f32[64, 64]
    attention_wo_weight_t = aten.t.default(attention_wo_weight)  # f32[64, 64] strides [1, 64]
    attention_wo_weight_t_t = aten.t.default(attention_wo_weight_t)  # f32[64, 64]
    mm_7 = aten.mm.default(view_13, attention_wo_weight_t_t); del view_13  # f32[128, 64]
    view_14 = aten.view.default(mm_7, [2, 64, 64]); del mm_7  # f32[2, 64, 64]
    grad_attention_wo_weight = aten.t.default(t_7); del t_7  # f32[64, 64]
    grads[layer + "attention.wo.weight"] = grad_attention_wo_weight; del grad_attention_wo_weight
    view_15 = aten.view.default(view_14, [2, 64, 4, 16]); del view_14  # f32[2, 64, 4, 16]
    transpose_3 = aten.transpose.int(view_15, 1, 2); del view_15  # f32[2, 4, 64, 16] strides [4096, 16, 64, 1]
    flash_attention_grad_query, flash_attention_grad_key, flash_attention_grad_value = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(transpose_3, transpose, transpose_1, transpose_2, flash_attention_output, flash_attention_logsumexp, 0.0, True); del transpose_3, transpose, transpose_1, transpose_2, flash_attention_output, flash_attention_logsumexp  # f32[2, 4, 64, 16] strides [4096, 16, 64, 1], f32[2, 2, 64, 16] strides [2048, 16, 32, 1], f32[2, 2, 64, 16] strides [2048, 16, 32, 1]
    transpose_4 = aten.transpose.int(flash_attention_grad_value, 1, 2); del flash_attention_grad_value  # f32[2, 64, 2, 16]
    transpose_5 = aten.transpose.int(flash_attention_grad_key, 1, 2); del flash_attention_grad_key  # f32[2, 64, 2, 16]
    transpose_6 = aten.transpose.int(flash_attention_grad_query, 1, 2); del flash_attention_grad_query  # f32[2, 64, 4, 16]
    sin = weights["sin"]  # f32[64, 1, 16]
    mul_12 = aten.mul.Tensor(transpose_5, sin)  # f32[2, 64, 2, 16]
    slice_1 = aten.slice.Tensor(mul_12, 3, 0, 8)  # f32[2, 64, 2, 8] strides [2048, 32, 16, 1]
    slice_2 = aten.slice.Tensor(mul_12, 3, 8, 16); del mul_12  # f32[2, 64, 2, 8] strides [2048, 32, 16, 1]
    slice_backward = aten.slice_backward.default(slice_2, [2, 64, 2, 16], 3, 0, 8, 1); del slice_2  # f32[2, 64, 2, 16]
    neg = aten.neg.default(slice_1); del slice_1  # f32[2, 64, 2, 8]
    slice_backward_1 = aten.slice_backward.default(neg, [2, 64, 2, 16], 3, 8, 9223372036854775807, 1); del neg  # f32[2, 64, 2, 16]
    add_4 = aten.add.Tensor(slice_backward, slice_backward_1); del slice_backward, slice_backward_1  # f32[2, 64, 2, 16]
    cos = weights["cos"]  # f32[64, 1, 16]
    mul_13 = aten.mul.Tensor(transpose_5, cos); del transpose_5  # f32[2, 64, 2, 16]
    add_5 = aten.add.Tensor(add_4, mul_13); del add_4, mul_13  # f32[2, 64, 2, 16]
    mul_14 = aten.mul.Tensor(transpose_6, sin)  # f32[2, 64, 4, 16]
    slice_3 = aten.slice.Tensor(mul_14, 3, 0, 8)  # f32[2, 64, 4, 8] strides [4096, 64, 16, 1]
    slice_4 = aten.slice.Tensor(mul_14, 3, 8, 16); del mul_14  # f32[2, 64, 4, 8] strides [4096, 64, 16, 1]
    slice_backward_2 = aten.slice_backward.default(slice_4, [2, 64, 4, 16], 3, 0, 8, 1); del slice_4  # f32[2, 64, 4, 16]
    neg_1 = aten.neg.default(slice_3); del slice_3  # f32[2, 64, 4, 8]
    slice_backward_3 = aten.slice_backward.default(neg_1, [2, 64, 4, 16], 3, 8, 9223372036854775807, 1); del neg_1  # f32[2, 64, 4, 16]
    add_6 = aten.add.Tensor(slice_backward_2, slice_backward_3); del slice_backward_2, slice_backward_3  # f32[2, 64, 4, 16]
    mul_15 = aten.mul.Tensor(transpose_6, cos); del transpose_6  # f32[2, 64, 4, 16]
    add_7 = aten.add.Tensor(add_6, mul_15); del add_6, mul_15  # f32[2, 64, 4, 16]
    view_16 = aten.view.default(transpose_4, [2, 64, 32]); del transpose_4  # f32[2, 64, 32]
    view_17 = aten.view.default(view_16, [128, 32]); del view_16  # f32[128, 32]
    t_8 = aten.t.default(view_17)  # f32[32, 128] strides [1, 32]
    mm_8 = aten.mm.default(t_8, view_4); del t_8, view_4  # f32[32, 64]
    t_9 = aten.t.default(mm_8); del mm_8  # f32[64, 32] strides [1, 64]
    attention_wv_weight = weights[layer + "attention.wv.weight"]  # f32[32, 64]
    attention_wv_weight_t = aten.t.default(attention_wv_weight)  # f32[64, 32] strides [1, 64]
    attention_wv_weight_t_t = aten.t.default(attention_wv_weight_t)  # f32[32, 64]
    mm_9 = aten.mm.default(view_17, attention_wv_weight_t_t); del view_17  # f32[128, 64]
    view_18 = aten.view.default(mm_9, [2, 64, 64]); del mm_9  # f32[2, 64, 64]
    grad_attention_wv_weight = aten.t.default(t_9); del t_9  # f32[32, 64]
    grads[layer + "attention.wv.weight"] = grad_attention_wv_weight; del grad_attention_wv_weight
    view_19 = aten.view.default(add_5, [2, 64, 32]); del add_5  # f32[2, 64, 32]
    view_20 = aten.view.default(view_19, [128, 32]); del view_19  # f32[128, 32]
    t_10 = aten.t.default(view_20)  # f32[32, 128] strides [1, 32]
    mm_10 = aten.mm.default(t_10, view_2); del t_10, view_2  # f32[32, 64]
    t_11 = aten.t.default(mm_10); del mm_10  # f32[64, 32] strides [1, 64]
    attention_wk_weight = weights[layer + "attention.wk.weight"]  # f32[32, 64]
    attention_wk_weight_t = aten.t.default(attention_wk_weight)  # f32[64, 32] strides [1, 64]
    attention_wk_weight_t_t = aten.t.default(attention_wk_weight_t)  # f32[32, 64]
    mm_11 = aten.mm.default(view_20, attention_wk_weight_t_t); del view_20  # f32[128, 64]
    view_21 = aten.view.default(mm_11, [2, 64, 64]); del mm_11  # f32[2, 64, 64]
    add_8 = aten.add.Tensor(view_18, view_21); del view_18, view_21  # f32[2, 64, 64]
    grad_attention_wk_weight = aten.t.default(t_11); del t_11  # f32[32, 64]
    grads[layer + "attention.wk.weight"] = grad_attention_wk_weight; del grad_attention_wk_weight
    view_22 = aten.view.default(add_7, [2, 64, 64]); del add_7  # f32[2, 64, 64]
    view_23 = aten.view.default(view_22, [128, 64]); del view_22  # f32[128, 64]
    t_12 = aten.t.default(view_23)  # f32[64, 128] strides [1, 64]
    mm_12 = aten.mm.default(t_12, view); del t_12, view  # f32[64, 64]
    t_13 = aten.t.default(mm_12); del mm_12  # f32[64, 64] strides [1, 64]
    attention_wq_weight = weights[layer + "attention.wq.weight"]  # f32[64, 64]
    attention_wq_weight_t = aten.t.default(attention_wq_weight)  # f32[64, 64] strides [1, 64]
    attention_wq_weight_t_t = aten.t.default(attention_wq_weight_t)  # f32[64, 64]
    mm_13 = aten.mm.default(view_23, attention_wq_weight_t_t); del view_23  # f32[128, 64]
    view_24 = aten.view.default(mm_13, [2, 64, 64]); del mm_13  # f32[2, 64, 64]
    add_9 = aten.add.Tensor(add_8, view_24); del add_8, view_24  # f32[2, 64, 64]
    grad_attention_wq_weight = aten.t.default(t_13); del t_13  # f32[64, 64]
    grads[layer + "attention.wq.weight"] = grad_attention_wq_weight; del grad_attention_wq_weight
    mul_16 = aten.mul.Tensor(add_9, mul); del mul  # f32[2, 64, 64]
    attention_norm_weight = weights[layer + "attention_norm.weight"]  # f32[64]
    mul_17 = aten.mul.Tensor(add_9, attention_norm_weight); del add_9  # f32[2, 64, 64]
    sum_3 = aten.sum.dim_IntList(mul_16, [0, 1], True); del mul_16  # f32[1, 1, 64]
    grad_attention_norm_weight = aten.view.default(sum_3, [64]); del sum_3  # f32[64]
    grads[layer + "attention_norm.weight"] = grad_attention_norm_weight; del grad_attention_norm_weight
    mul_18 = aten.mul.Tensor(mul_17, x)  # f32[2, 64, 64]
    mul_19 = aten.mul.Tensor(mul_17, rsqrt); del mul_17  # f32[2, 64, 64]
    sum_4 = aten.sum.dim_IntList(mul_18, [2], True); del mul_18  # f32[2, 64, 1]
    add_10 = aten.add.Tensor(add_2, mul_19); del add_2, mul_19  # f32[2, 64, 64]
    pow_3 = aten.pow.Tensor_Scalar(rsqrt, 3); del rsqrt  # f32[2, 64, 1]
    mul_20 = aten.mul.Scalar(sum_4, -0.5); del sum_4  # f32[2, 64, 1]
    mul_21 = aten.mul.Tensor(mul_20, pow_3); del mul_20, pow_3  # f32[2, 64, 1]
    expand_1 = aten.expand.default(mul_21, [2, 64, 64]); del mul_21  # f32[2, 64, 64] strides [64, 1, 0]
    div_1 = aten.div.Scalar(expand_1, 64); del expand_1  # f32[2, 64, 64]
    pow_4 = aten.pow.Tensor_Scalar(x, 1.0); del x  # f32[2, 64, 64]
    mul_22 = aten.mul.Scalar(pow_4, 2.0); del pow_4  # f32[2, 64, 64]
    mul_23 = aten.mul.Tensor(div_1, mul_22); del div_1, mul_22  # f32[2, 64, 64]
    add_11 = aten.add.Tensor(add_10, mul_23); del add_10, mul_23  # f32[2, 64, 64]
    return add_11


def before_layers_backward(batch, grads, grad):
    # grad: f32[2, 64, 64]
    input_0 = batch["0"]  # i64[2, 64]
    grad_tok_embeddings_weight = aten.embedding_dense_backward.default(grad, input_0, 512, -1, False)  # f32[512, 64]
    grads["tok_embeddings.weight"] = grad_tok_embeddings_weight; del grad_tok_embeddings_weight


@torch.no_grad()
def step(weights, batch, grad_loss, groups):
    saved, grads = {}, {}
    x = before_layers_forward(weights, batch)
    for i in range(4):
        layer = f"layers.{i}."
        x = layers_forward(weights, layer, saved, x)
    loss = after_layers_forward(weights, batch, saved, x)
    del x
    grad = after_layers_backward(weights, batch, saved, grads, grad_loss)
    for i in reversed(range(4)):
        layer = f"layers.{i}."
        grad = layers_backward(weights, layer, saved, grads, grad)
    before_layers_backward(batch, grads, grad)
    del grad
    return loss, grads
