"""The forward and backward of bertforsequenceclassification on cpu, as ATen ops.

forward(weights, batch) returns (outputs, saved). backward(weights, batch, saved, grad_outputs) returns grads.
weights: the parameters and buffers by name; "w:cast" is autocast's cast of w. batch: the model's arguments by name.
outputs: what the model returns, by name. grad_outputs: the gradients of some of those.
grads: one gradient for each use of a weight ("w", "w#2") or of an argument ("batch:x").
A comment gives each value's dtype and shape, and its strides unless it is contiguous.
T change from call to call, within the ranges that the manifest gives.
"""

import json
from pathlib import Path

import torch

# Rank constants: the only lines that differ between ranks. Do not edit.
FORMAT = 2
RANK = 0
# End of rank constants.

aten = torch.ops.aten
HALVES = json.loads(Path(__file__).with_name("bertforsequenceclassification_manifest.json").read_bytes())["halves"]


def expect(found, traced, where):
    """The model read this value in Python, so the ops that follow are right for that value alone."""
    if found != traced:
        raise RuntimeError(f"{where} reads a value that was {traced} when it was traced and is {found} now")


def before_layer_forward(weights, batch, saved, T):
    bert_embeddings_token_type_ids = weights["bert.embeddings.token_type_ids"]  # i64[1, 512]
    bert_embeddings_token_type_ids_expand = aten.expand.default(bert_embeddings_token_type_ids, [1, -1])  # i64[1, 512]
    bert_embeddings_position_ids = weights["bert.embeddings.position_ids"]  # i64[1, 512]
    bert_embeddings_position_ids_slice = aten.slice.Tensor(bert_embeddings_position_ids, 1, 0, T)  # i64[1, T]
    gather_1 = aten.gather.default(bert_embeddings_token_type_ids_expand, 1, bert_embeddings_position_ids_slice)  # i64[1, T]
    expand = aten.expand.default(gather_1, [16, T]); del gather_1  # i64[16, T] strides [0, 1]
    bert_embeddings_word_embeddings_weight = weights["bert.embeddings.word_embeddings.weight"]  # f32[30522, 384]
    input_ids = batch["input_ids"]  # i64[16, T]
    embedding = aten.embedding.default(bert_embeddings_word_embeddings_weight, input_ids, 0)  # f32[16, T, 384]
    bert_embeddings_token_type_embeddings_weight = weights["bert.embeddings.token_type_embeddings.weight"]  # f32[2, 384]
    embedding_1 = aten.embedding.default(bert_embeddings_token_type_embeddings_weight, expand)  # f32[16, T, 384]
    add = aten.add.Tensor(embedding, embedding_1); del embedding, embedding_1  # f32[16, T, 384]
    bert_embeddings_position_embeddings_weight = weights["bert.embeddings.position_embeddings.weight"]  # f32[512, 384]
    embedding_2 = aten.embedding.default(bert_embeddings_position_embeddings_weight, bert_embeddings_position_ids_slice)  # f32[1, T, 384]
    add_1 = aten.add.Tensor(add, embedding_2); del add, embedding_2  # f32[16, T, 384]
    bert_embeddings_LayerNorm_weight = weights["bert.embeddings.LayerNorm.weight"]  # f32[384]
    bert_embeddings_LayerNorm_bias = weights["bert.embeddings.LayerNorm.bias"]  # f32[384]
    native_layer_norm, native_layer_norm_1, native_layer_norm_2 = aten.native_layer_norm.default(add_1, [384], bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, 1e-12)  # f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]
    empty_like = aten.empty_like.default(native_layer_norm)  # f32[16, T, 384]
    bernoulli = aten.bernoulli_.float(empty_like, 0.9); del empty_like  # f32[16, T, 384]
    div = aten.div_.Scalar(bernoulli, 0.9); del bernoulli  # f32[16, T, 384]
    mul = aten.mul.Tensor(native_layer_norm, div); del native_layer_norm  # f32[16, T, 384]
    attention_mask = batch["attention_mask"]  # i64[16, T]
    to_copy = aten._to_copy.default(attention_mask, dtype=torch.bool, device="cpu")  # bool[16, T]
    all_1 = aten.all.default(to_copy)  # bool[]
    expect(aten._local_scalar_dense.default(all_1), False, "masking_utils.py, line 353"); del all_1
    arange = aten.arange.default(16, device="cpu")  # i64[16]
    arange_1 = aten.arange.default(1, device="cpu")  # i64[1]
    arange_2 = aten.arange.default(T, device="cpu")  # i64[T]
    add_2 = aten.add.Tensor(arange_2, 0); del arange_2  # i64[T]
    arange_3 = aten.arange.default(T, device="cpu")  # i64[T]
    add_3 = aten.add.Tensor(arange_3, 0); del arange_3  # i64[T]
    unsqueeze = aten.unsqueeze.default(arange, 1); del arange  # i64[16, 1]
    unsqueeze_1 = aten.unsqueeze.default(unsqueeze, 2); del unsqueeze  # i64[16, 1, 1]
    unsqueeze_2 = aten.unsqueeze.default(unsqueeze_1, 3); del unsqueeze_1  # i64[16, 1, 1, 1]
    unsqueeze_3 = aten.unsqueeze.default(arange_1, 0); del arange_1  # i64[1, 1]
    unsqueeze_4 = aten.unsqueeze.default(unsqueeze_3, 2); del unsqueeze_3  # i64[1, 1, 1]
    unsqueeze_5 = aten.unsqueeze.default(unsqueeze_4, 3); del unsqueeze_4, unsqueeze_5  # i64[1, 1, 1, 1]
    unsqueeze_6 = aten.unsqueeze.default(add_2, 0); del add_2  # i64[1, T]
    unsqueeze_7 = aten.unsqueeze.default(unsqueeze_6, 1); del unsqueeze_6  # i64[1, 1, T]
    unsqueeze_8 = aten.unsqueeze.default(unsqueeze_7, 3); del unsqueeze_7  # i64[1, 1, T, 1]
    unsqueeze_9 = aten.unsqueeze.default(add_3, 0); del add_3  # i64[1, T]
    unsqueeze_10 = aten.unsqueeze.default(unsqueeze_9, 1); del unsqueeze_9  # i64[1, 1, T]
    unsqueeze_11 = aten.unsqueeze.default(unsqueeze_10, 2); del unsqueeze_10  # i64[1, 1, 1, T]
    new_ones = aten.new_ones.default(unsqueeze_8, [], dtype=torch.bool)  # bool[]
    ge = aten.ge.Scalar(unsqueeze_8, 0); del unsqueeze_8  # bool[1, 1, T, 1]
    bitwise_and = aten.bitwise_and.Tensor(new_ones, ge); del new_ones, ge  # bool[1, 1, T, 1]
    index = aten.index.Tensor(to_copy, [unsqueeze_2, unsqueeze_11]); del to_copy, unsqueeze_2, unsqueeze_11  # bool[16, 1, 1, T]
    bitwise_and_1 = aten.bitwise_and.Tensor(bitwise_and, index); del bitwise_and, index  # bool[16, 1, T, T]
    expand_1 = aten.expand.default(bitwise_and_1, [16, -1, T, T]); del bitwise_and_1  # bool[16, 1, T, T]
    saved["before_layer"] = [expand, add_1, native_layer_norm_1, native_layer_norm_2, div]
    return mul, expand_1


def layer_forward(weights, layer, saved, T, x, x_1):
    # x: f32[16, T, 384]; x_1: bool[16, 1, T, T]
    view = aten.view.default(x, [16 * T, 384])  # f32[16 * T, 384]
    attention_self_query_bias = weights[layer + "attention.self.query.bias"]  # f32[384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    attention_self_query_weight_t = aten.t.default(attention_self_query_weight)  # f32[384, 384] strides [1, 384]
    addmm = aten.addmm.default(attention_self_query_bias, view, attention_self_query_weight_t)  # f32[16 * T, 384]
    view_1 = aten.view.default(addmm, [16, T, 384]); del addmm  # f32[16, T, 384]
    view_2 = aten.view.default(view_1, [16, T, -1, 32]); del view_1  # f32[16, T, 12, 32]
    transpose = aten.transpose.int(view_2, 1, 2); del view_2  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    view_3 = aten.view.default(x, [16 * T, 384])  # f32[16 * T, 384]
    attention_self_key_bias = weights[layer + "attention.self.key.bias"]  # f32[384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_key_weight_t = aten.t.default(attention_self_key_weight)  # f32[384, 384] strides [1, 384]
    addmm_1 = aten.addmm.default(attention_self_key_bias, view_3, attention_self_key_weight_t)  # f32[16 * T, 384]
    view_4 = aten.view.default(addmm_1, [16, T, 384]); del addmm_1  # f32[16, T, 384]
    view_5 = aten.view.default(view_4, [16, T, -1, 32]); del view_4  # f32[16, T, 12, 32]
    transpose_1 = aten.transpose.int(view_5, 1, 2); del view_5  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    view_6 = aten.view.default(x, [16 * T, 384])  # f32[16 * T, 384]
    attention_self_value_bias = weights[layer + "attention.self.value.bias"]  # f32[384]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    attention_self_value_weight_t = aten.t.default(attention_self_value_weight)  # f32[384, 384] strides [1, 384]
    addmm_2 = aten.addmm.default(attention_self_value_bias, view_6, attention_self_value_weight_t)  # f32[16 * T, 384]
    view_7 = aten.view.default(addmm_2, [16, T, 384]); del addmm_2  # f32[16, T, 384]
    view_8 = aten.view.default(view_7, [16, T, -1, 32]); del view_7  # f32[16, T, 12, 32]
    transpose_2 = aten.transpose.int(view_8, 1, 2); del view_8  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    scalar_tensor = aten.scalar_tensor.default(float("-inf"), dtype=torch.float32, device="cpu")  # f32[]
    scalar_tensor_1 = aten.scalar_tensor.default(0.0, dtype=torch.float32, device="cpu")  # f32[]
    where = aten.where.self(x_1, scalar_tensor_1, scalar_tensor); del scalar_tensor_1, scalar_tensor  # f32[16, 1, T, T]
    mul = aten.mul.Scalar(transpose, 0.4204482076268573); del transpose  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    transpose_3 = aten.transpose.int(transpose_1, -2, -1); del transpose_1  # f32[16, 12, 32, T] strides [384 * T, 32, 1, 384]
    mul_1 = aten.mul.Scalar(transpose_3, 0.4204482076268573); del transpose_3  # f32[16, 12, 32, T] strides [384 * T, 32, 1, 384]
    expand = aten.expand.default(mul, [16, 12, T, 32]); del mul  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    clone = aten.clone.default(expand, memory_format=torch.contiguous_format); del expand  # f32[16, 12, T, 32]
    unsafe_view = aten._unsafe_view.default(clone, [192, T, 32]); del clone  # f32[192, T, 32]
    expand_1 = aten.expand.default(mul_1, [16, 12, 32, T]); del mul_1  # f32[16, 12, 32, T] strides [384 * T, 32, 1, 384]
    clone_1 = aten.clone.default(expand_1, memory_format=torch.contiguous_format); del expand_1  # f32[16, 12, 32, T]
    unsafe_view_1 = aten._unsafe_view.default(clone_1, [192, 32, T]); del clone_1  # f32[192, 32, T]
    bmm = aten.bmm.default(unsafe_view, unsafe_view_1)  # f32[192, T, T]
    unsafe_view_2 = aten._unsafe_view.default(bmm, [16, 12, T, T]); del bmm  # f32[16, 12, T, T]
    add = aten.add.Tensor(unsafe_view_2, where); del unsafe_view_2, where  # f32[16, 12, T, T]
    safe_softmax = aten._safe_softmax.default(add, -1); del add  # f32[16, 12, T, T]
    empty_like = aten.empty_like.default(safe_softmax)  # f32[16, 12, T, T]
    bernoulli = aten.bernoulli_.float(empty_like, 0.9); del empty_like  # f32[16, 12, T, T]
    div = aten.div_.Scalar(bernoulli, 0.9); del bernoulli  # f32[16, 12, T, T]
    mul_2 = aten.mul.Tensor(safe_softmax, div)  # f32[16, 12, T, T]
    expand_2 = aten.expand.default(mul_2, [16, 12, T, T]); del mul_2  # f32[16, 12, T, T]
    view_9 = aten.view.default(expand_2, [192, T, T]); del expand_2  # f32[192, T, T]
    expand_3 = aten.expand.default(transpose_2, [16, 12, T, 32]); del transpose_2  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    clone_2 = aten.clone.default(expand_3, memory_format=torch.contiguous_format); del expand_3  # f32[16, 12, T, 32]
    unsafe_view_3 = aten._unsafe_view.default(clone_2, [192, T, 32]); del clone_2  # f32[192, T, 32]
    bmm_1 = aten.bmm.default(view_9, unsafe_view_3)  # f32[192, T, 32]
    unsafe_view_4 = aten._unsafe_view.default(bmm_1, [16, 12, T, 32]); del bmm_1  # f32[16, 12, T, 32]
    transpose_4 = aten.transpose.int(unsafe_view_4, 1, 2); del unsafe_view_4  # f32[16, T, 12, 32] strides [384 * T, 32, 32 * T, 1]
    clone_3 = aten.clone.default(transpose_4, memory_format=torch.contiguous_format); del transpose_4  # f32[16, T, 12, 32]
    view_10 = aten.view.default(clone_3, [16, T, -1]); del clone_3  # f32[16, T, 384]
    view_11 = aten.view.default(view_10, [16 * T, 384]); del view_10  # f32[16 * T, 384]
    attention_output_dense_bias = weights[layer + "attention.output.dense.bias"]  # f32[384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    attention_output_dense_weight_t = aten.t.default(attention_output_dense_weight)  # f32[384, 384] strides [1, 384]
    addmm_3 = aten.addmm.default(attention_output_dense_bias, view_11, attention_output_dense_weight_t)  # f32[16 * T, 384]
    view_12 = aten.view.default(addmm_3, [16, T, 384]); del addmm_3  # f32[16, T, 384]
    empty_like_1 = aten.empty_like.default(view_12)  # f32[16, T, 384]
    bernoulli_1 = aten.bernoulli_.float(empty_like_1, 0.9); del empty_like_1  # f32[16, T, 384]
    div_1 = aten.div_.Scalar(bernoulli_1, 0.9); del bernoulli_1  # f32[16, T, 384]
    mul_3 = aten.mul.Tensor(view_12, div_1); del view_12  # f32[16, T, 384]
    add_1 = aten.add.Tensor(mul_3, x); del mul_3  # f32[16, T, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    native_layer_norm, native_layer_norm_1, native_layer_norm_2 = aten.native_layer_norm.default(add_1, [384], attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, 1e-12)  # f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]
    view_13 = aten.view.default(native_layer_norm, [16 * T, 384])  # f32[16 * T, 384]
    intermediate_dense_bias = weights[layer + "intermediate.dense.bias"]  # f32[1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    intermediate_dense_weight_t = aten.t.default(intermediate_dense_weight)  # f32[384, 1536] strides [1, 384]
    addmm_4 = aten.addmm.default(intermediate_dense_bias, view_13, intermediate_dense_weight_t)  # f32[16 * T, 1536]
    view_14 = aten.view.default(addmm_4, [16, T, 1536]); del addmm_4  # f32[16, T, 1536]
    gelu = aten.gelu.default(view_14)  # f32[16, T, 1536]
    view_15 = aten.view.default(gelu, [16 * T, 1536]); del gelu  # f32[16 * T, 1536]
    output_dense_bias = weights[layer + "output.dense.bias"]  # f32[384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    output_dense_weight_t = aten.t.default(output_dense_weight)  # f32[1536, 384] strides [1, 1536]
    addmm_5 = aten.addmm.default(output_dense_bias, view_15, output_dense_weight_t)  # f32[16 * T, 384]
    view_16 = aten.view.default(addmm_5, [16, T, 384]); del addmm_5  # f32[16, T, 384]
    empty_like_2 = aten.empty_like.default(view_16)  # f32[16, T, 384]
    bernoulli_2 = aten.bernoulli_.float(empty_like_2, 0.9); del empty_like_2  # f32[16, T, 384]
    div_2 = aten.div_.Scalar(bernoulli_2, 0.9); del bernoulli_2  # f32[16, T, 384]
    mul_4 = aten.mul.Tensor(view_16, div_2); del view_16  # f32[16, T, 384]
    add_2 = aten.add.Tensor(mul_4, native_layer_norm); del mul_4, native_layer_norm  # f32[16, T, 384]
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    native_layer_norm_3, native_layer_norm_4, native_layer_norm_5 = aten.native_layer_norm.default(add_2, [384], output_LayerNorm_weight, output_LayerNorm_bias, 1e-12)  # f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]
    saved[layer] = [view, view_3, view_6, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add_1, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_2, native_layer_norm_4, native_layer_norm_5]
    return native_layer_norm_3


def after_layer_forward(weights, batch, saved, outputs, T, x):
    # x: f32[16, T, 384]
    select = aten.select.int(x, 1, 0)  # f32[16, 384] strides [384 * T, 1]
    bert_pooler_dense_bias = weights["bert.pooler.dense.bias"]  # f32[384]
    bert_pooler_dense_weight = weights["bert.pooler.dense.weight"]  # f32[384, 384]
    bert_pooler_dense_weight_t = aten.t.default(bert_pooler_dense_weight)  # f32[384, 384] strides [1, 384]
    addmm = aten.addmm.default(bert_pooler_dense_bias, select, bert_pooler_dense_weight_t)  # f32[16, 384]
    tanh = aten.tanh.default(addmm); del addmm  # f32[16, 384]
    empty_like = aten.empty_like.default(tanh)  # f32[16, 384]
    bernoulli = aten.bernoulli_.float(empty_like, 0.9); del empty_like  # f32[16, 384]
    div = aten.div_.Scalar(bernoulli, 0.9); del bernoulli  # f32[16, 384]
    mul = aten.mul.Tensor(tanh, div)  # f32[16, 384]
    classifier_bias = weights["classifier.bias"]  # f32[4]
    classifier_weight = weights["classifier.weight"]  # f32[4, 384]
    classifier_weight_t = aten.t.default(classifier_weight)  # f32[384, 4] strides [1, 384]
    addmm_1 = aten.addmm.default(classifier_bias, mul, classifier_weight_t)  # f32[16, 4]
    log_softmax = aten._log_softmax.default(addmm_1, 1, False)  # f32[16, 4]
    labels = batch["labels"]  # i64[16]
    nll_loss_forward_output, nll_loss_forward_total_weight = aten.nll_loss_forward.default(log_softmax, labels, None, 1, -100)  # f32[], f32[]
    outputs["loss"] = nll_loss_forward_output; del nll_loss_forward_output
    outputs["logits"] = addmm_1; del addmm_1
    saved["after_layer"] = [select, tanh, div, mul, log_softmax, nll_loss_forward_total_weight]


def after_layer_backward(weights, batch, saved, grad_outputs, grads, T):
    [select, tanh, div, mul, log_softmax, nll_loss_forward_total_weight] = saved.pop("after_layer")
    grad_loss = grad_outputs["loss"]  # f32[]
    labels = batch["labels"]  # i64[16]
    nll_loss_backward = aten.nll_loss_backward.default(grad_loss, log_softmax, labels, None, 1, -100, nll_loss_forward_total_weight); del nll_loss_forward_total_weight  # f32[16, 4]
    log_softmax_backward_data = aten._log_softmax_backward_data.default(nll_loss_backward, log_softmax, 1, torch.float32); del nll_loss_backward, log_softmax  # f32[16, 4]
    classifier_weight = weights["classifier.weight"]  # f32[4, 384]
    classifier_weight_t = aten.t.default(classifier_weight)  # f32[384, 4] strides [1, 384]
    classifier_weight_t_t = aten.t.default(classifier_weight_t)  # f32[4, 384]
    mm = aten.mm.default(log_softmax_backward_data, classifier_weight_t_t)  # f32[16, 384]
    t = aten.t.default(log_softmax_backward_data)  # f32[4, 16] strides [1, 4]
    mm_1 = aten.mm.default(t, mul); del t, mul  # f32[4, 384]
    t_1 = aten.t.default(mm_1); del mm_1  # f32[384, 4] strides [1, 384]
    sum_1 = aten.sum.dim_IntList(log_softmax_backward_data, [0], True); del log_softmax_backward_data  # f32[1, 4]
    grad_classifier_bias = aten.view.default(sum_1, [4]); del sum_1  # f32[4]
    grads["classifier.bias"] = grad_classifier_bias; del grad_classifier_bias
    grad_classifier_weight = aten.t.default(t_1); del t_1  # f32[4, 384]
    grads["classifier.weight"] = grad_classifier_weight; del grad_classifier_weight
    mul_1 = aten.mul.Tensor(mm, div); del mm, div  # f32[16, 384]
    tanh_backward = aten.tanh_backward.default(mul_1, tanh); del mul_1, tanh  # f32[16, 384]
    bert_pooler_dense_weight = weights["bert.pooler.dense.weight"]  # f32[384, 384]
    bert_pooler_dense_weight_t = aten.t.default(bert_pooler_dense_weight)  # f32[384, 384] strides [1, 384]
    bert_pooler_dense_weight_t_t = aten.t.default(bert_pooler_dense_weight_t)  # f32[384, 384]
    mm_2 = aten.mm.default(tanh_backward, bert_pooler_dense_weight_t_t)  # f32[16, 384]
    t_2 = aten.t.default(tanh_backward)  # f32[384, 16] strides [1, 384]
    mm_3 = aten.mm.default(t_2, select); del t_2, select  # f32[384, 384]
    t_3 = aten.t.default(mm_3); del mm_3  # f32[384, 384] strides [1, 384]
    sum_2 = aten.sum.dim_IntList(tanh_backward, [0], True); del tanh_backward  # f32[1, 384]
    grad_bert_pooler_dense_bias = aten.view.default(sum_2, [384]); del sum_2  # f32[384]
    grads["bert.pooler.dense.bias"] = grad_bert_pooler_dense_bias; del grad_bert_pooler_dense_bias
    grad_bert_pooler_dense_weight = aten.t.default(t_3); del t_3  # f32[384, 384]
    grads["bert.pooler.dense.weight"] = grad_bert_pooler_dense_weight; del grad_bert_pooler_dense_weight
    select_backward = aten.select_backward.default(mm_2, [16, T, 384], 1, 0); del mm_2  # f32[16, T, 384]
    return select_backward


def layer_backward(weights, layer, saved, grads, T, grad):
    # grad: f32[16, T, 384]
    [view, view_3, view_6, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add_1, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_2, native_layer_norm_4, native_layer_norm_5] = saved.pop(layer)
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    native_layer_norm_backward, grad_output_LayerNorm_weight, grad_output_LayerNorm_bias = aten.native_layer_norm_backward.default(grad, add_2, [384], native_layer_norm_4, native_layer_norm_5, output_LayerNorm_weight, output_LayerNorm_bias, [True, True, True]); del add_2, native_layer_norm_4, native_layer_norm_5  # f32[16, T, 384], f32[384], f32[384]
    grads[layer + "output.LayerNorm.weight"] = grad_output_LayerNorm_weight; del grad_output_LayerNorm_weight
    grads[layer + "output.LayerNorm.bias"] = grad_output_LayerNorm_bias; del grad_output_LayerNorm_bias
    mul = aten.mul.Tensor(native_layer_norm_backward, div_2); del div_2  # f32[16, T, 384]
    view_1 = aten.view.default(mul, [16 * T, 384]); del mul  # f32[16 * T, 384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    output_dense_weight_t = aten.t.default(output_dense_weight)  # f32[1536, 384] strides [1, 1536]
    output_dense_weight_t_t = aten.t.default(output_dense_weight_t)  # f32[384, 1536]
    mm = aten.mm.default(view_1, output_dense_weight_t_t)  # f32[16 * T, 1536]
    t = aten.t.default(view_1)  # f32[384, 16 * T] strides [1, 384]
    mm_1 = aten.mm.default(t, view_15); del t, view_15  # f32[384, 1536]
    t_1 = aten.t.default(mm_1); del mm_1  # f32[1536, 384] strides [1, 1536]
    sum_1 = aten.sum.dim_IntList(view_1, [0], True); del view_1  # f32[1, 384]
    grad_output_dense_bias = aten.view.default(sum_1, [384]); del sum_1  # f32[384]
    grads[layer + "output.dense.bias"] = grad_output_dense_bias; del grad_output_dense_bias
    grad_output_dense_weight = aten.t.default(t_1); del t_1  # f32[384, 1536]
    grads[layer + "output.dense.weight"] = grad_output_dense_weight; del grad_output_dense_weight
    view_2 = aten.view.default(mm, [16, T, 1536]); del mm  # f32[16, T, 1536]
    gelu_backward = aten.gelu_backward.default(view_2, view_14); del view_2, view_14  # f32[16, T, 1536]
    view_4 = aten.view.default(gelu_backward, [16 * T, 1536]); del gelu_backward  # f32[16 * T, 1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    intermediate_dense_weight_t = aten.t.default(intermediate_dense_weight)  # f32[384, 1536] strides [1, 384]
    intermediate_dense_weight_t_t = aten.t.default(intermediate_dense_weight_t)  # f32[1536, 384]
    mm_2 = aten.mm.default(view_4, intermediate_dense_weight_t_t)  # f32[16 * T, 384]
    t_2 = aten.t.default(view_4)  # f32[1536, 16 * T] strides [1, 1536]
    mm_3 = aten.mm.default(t_2, view_13); del t_2, view_13  # f32[1536, 384]
    t_3 = aten.t.default(mm_3); del mm_3  # f32[384, 1536] strides [1, 384]
    sum_2 = aten.sum.dim_IntList(view_4, [0], True); del view_4  # f32[1, 1536]
    grad_intermediate_dense_bias = aten.view.default(sum_2, [1536]); del sum_2  # f32[1536]
    grads[layer + "intermediate.dense.bias"] = grad_intermediate_dense_bias; del grad_intermediate_dense_bias
    grad_intermediate_dense_weight = aten.t.default(t_3); del t_3  # f32[1536, 384]
    grads[layer + "intermediate.dense.weight"] = grad_intermediate_dense_weight; del grad_intermediate_dense_weight
    view_5 = aten.view.default(mm_2, [16, T, 384]); del mm_2  # f32[16, T, 384]
    add = aten.add.Tensor(native_layer_norm_backward, view_5); del native_layer_norm_backward, view_5  # f32[16, T, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    native_layer_norm_backward_1, grad_attention_output_LayerNorm_weight, grad_attention_output_LayerNorm_bias = aten.native_layer_norm_backward.default(add, add_1, [384], native_layer_norm_1, native_layer_norm_2, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, [True, True, True]); del add, add_1, native_layer_norm_1, native_layer_norm_2  # f32[16, T, 384], f32[384], f32[384]
    grads[layer + "attention.output.LayerNorm.weight"] = grad_attention_output_LayerNorm_weight; del grad_attention_output_LayerNorm_weight
    grads[layer + "attention.output.LayerNorm.bias"] = grad_attention_output_LayerNorm_bias; del grad_attention_output_LayerNorm_bias
    mul_1 = aten.mul.Tensor(native_layer_norm_backward_1, div_1); del div_1  # f32[16, T, 384]
    view_7 = aten.view.default(mul_1, [16 * T, 384]); del mul_1  # f32[16 * T, 384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    attention_output_dense_weight_t = aten.t.default(attention_output_dense_weight)  # f32[384, 384] strides [1, 384]
    attention_output_dense_weight_t_t = aten.t.default(attention_output_dense_weight_t)  # f32[384, 384]
    mm_4 = aten.mm.default(view_7, attention_output_dense_weight_t_t)  # f32[16 * T, 384]
    t_4 = aten.t.default(view_7)  # f32[384, 16 * T] strides [1, 384]
    mm_5 = aten.mm.default(t_4, view_11); del t_4, view_11  # f32[384, 384]
    t_5 = aten.t.default(mm_5); del mm_5  # f32[384, 384] strides [1, 384]
    sum_3 = aten.sum.dim_IntList(view_7, [0], True); del view_7  # f32[1, 384]
    grad_attention_output_dense_bias = aten.view.default(sum_3, [384]); del sum_3  # f32[384]
    grads[layer + "attention.output.dense.bias"] = grad_attention_output_dense_bias; del grad_attention_output_dense_bias
    grad_attention_output_dense_weight = aten.t.default(t_5); del t_5  # f32[384, 384]
    grads[layer + "attention.output.dense.weight"] = grad_attention_output_dense_weight; del grad_attention_output_dense_weight
    view_8 = aten.view.default(mm_4, [16, T, 384]); del mm_4  # f32[16, T, 384]
    view_10 = aten.view.default(view_8, [16, T, 12, 32]); del view_8  # f32[16, T, 12, 32]
    transpose = aten.transpose.int(view_10, 1, 2); del view_10  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    clone = aten.clone.default(transpose, memory_format=torch.contiguous_format); del transpose  # f32[16, 12, T, 32]
    unsafe_view_2 = aten._unsafe_view.default(clone, [192, T, 32]); del clone  # f32[192, T, 32]
    transpose_1 = aten.transpose.int(view_9, 1, 2); del view_9  # f32[192, T, T] strides [T * T, 1, T]
    bmm = aten.bmm.default(transpose_1, unsafe_view_2); del transpose_1  # f32[192, T, 32]
    transpose_2 = aten.transpose.int(unsafe_view_3, 1, 2); del unsafe_view_3  # f32[192, 32, T] strides [32 * T, 1, 32]
    bmm_1 = aten.bmm.default(unsafe_view_2, transpose_2); del unsafe_view_2, transpose_2  # f32[192, T, T]
    view_12 = aten.view.default(bmm, [16, 12, T, 32]); del bmm  # f32[16, 12, T, 32]
    view_16 = aten.view.default(bmm_1, [16, 12, T, T]); del bmm_1  # f32[16, 12, T, T]
    mul_2 = aten.mul.Tensor(view_16, div); del view_16, div  # f32[16, 12, T, T]
    softmax_backward_data = aten._softmax_backward_data.default(mul_2, safe_softmax, -1, torch.float32); del mul_2, safe_softmax  # f32[16, 12, T, T]
    view_17 = aten.view.default(softmax_backward_data, [192, T, T]); del softmax_backward_data  # f32[192, T, T]
    transpose_3 = aten.transpose.int(unsafe_view, 1, 2); del unsafe_view  # f32[192, 32, T] strides [32 * T, 1, 32]
    bmm_2 = aten.bmm.default(transpose_3, view_17); del transpose_3  # f32[192, 32, T]
    transpose_4 = aten.transpose.int(unsafe_view_1, 1, 2); del unsafe_view_1  # f32[192, T, 32] strides [32 * T, 1, T]
    bmm_3 = aten.bmm.default(view_17, transpose_4); del view_17, transpose_4  # f32[192, T, 32]
    view_18 = aten.view.default(bmm_2, [16, 12, 32, T]); del bmm_2  # f32[16, 12, 32, T]
    view_19 = aten.view.default(bmm_3, [16, 12, T, 32]); del bmm_3  # f32[16, 12, T, 32]
    mul_3 = aten.mul.Scalar(view_18, 0.4204482076268573); del view_18  # f32[16, 12, 32, T]
    transpose_5 = aten.transpose.int(mul_3, -2, -1); del mul_3  # f32[16, 12, T, 32] strides [384 * T, 32 * T, 1, T]
    mul_4 = aten.mul.Scalar(view_19, 0.4204482076268573); del view_19  # f32[16, 12, T, 32]
    transpose_6 = aten.transpose.int(view_12, 1, 2); del view_12  # f32[16, T, 12, 32] strides [384 * T, 32, 32 * T, 1]
    clone_1 = aten.clone.default(transpose_6, memory_format=torch.contiguous_format); del transpose_6  # f32[16, T, 12, 32]
    unsafe_view_4 = aten._unsafe_view.default(clone_1, [16, T, 384]); del clone_1  # f32[16, T, 384]
    view_20 = aten.view.default(unsafe_view_4, [16 * T, 384]); del unsafe_view_4  # f32[16 * T, 384]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    attention_self_value_weight_t = aten.t.default(attention_self_value_weight)  # f32[384, 384] strides [1, 384]
    attention_self_value_weight_t_t = aten.t.default(attention_self_value_weight_t)  # f32[384, 384]
    mm_6 = aten.mm.default(view_20, attention_self_value_weight_t_t)  # f32[16 * T, 384]
    t_6 = aten.t.default(view_20)  # f32[384, 16 * T] strides [1, 384]
    mm_7 = aten.mm.default(t_6, view_6); del t_6, view_6  # f32[384, 384]
    t_7 = aten.t.default(mm_7); del mm_7  # f32[384, 384] strides [1, 384]
    sum_4 = aten.sum.dim_IntList(view_20, [0], True); del view_20  # f32[1, 384]
    grad_attention_self_value_bias = aten.view.default(sum_4, [384]); del sum_4  # f32[384]
    grads[layer + "attention.self.value.bias"] = grad_attention_self_value_bias; del grad_attention_self_value_bias
    grad_attention_self_value_weight = aten.t.default(t_7); del t_7  # f32[384, 384]
    grads[layer + "attention.self.value.weight"] = grad_attention_self_value_weight; del grad_attention_self_value_weight
    view_21 = aten.view.default(mm_6, [16, T, 384]); del mm_6  # f32[16, T, 384]
    add_3 = aten.add.Tensor(native_layer_norm_backward_1, view_21); del native_layer_norm_backward_1, view_21  # f32[16, T, 384]
    transpose_7 = aten.transpose.int(transpose_5, 1, 2); del transpose_5  # f32[16, T, 12, 32] strides [384 * T, 1, 32 * T, T]
    view_22 = aten.view.default(transpose_7, [16, T, 384]); del transpose_7  # f32[16, T, 384] strides [384 * T, 1, T]
    clone_2 = aten.clone.default(view_22, memory_format=torch.contiguous_format); del view_22  # f32[16, T, 384]
    unsafe_view_5 = aten._unsafe_view.default(clone_2, [16 * T, 384]); del clone_2  # f32[16 * T, 384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_key_weight_t = aten.t.default(attention_self_key_weight)  # f32[384, 384] strides [1, 384]
    attention_self_key_weight_t_t = aten.t.default(attention_self_key_weight_t)  # f32[384, 384]
    mm_8 = aten.mm.default(unsafe_view_5, attention_self_key_weight_t_t)  # f32[16 * T, 384]
    t_8 = aten.t.default(unsafe_view_5)  # f32[384, 16 * T] strides [1, 384]
    mm_9 = aten.mm.default(t_8, view_3); del t_8, view_3  # f32[384, 384]
    t_9 = aten.t.default(mm_9); del mm_9  # f32[384, 384] strides [1, 384]
    sum_5 = aten.sum.dim_IntList(unsafe_view_5, [0], True); del unsafe_view_5  # f32[1, 384]
    grad_attention_self_key_bias = aten.view.default(sum_5, [384]); del sum_5  # f32[384]
    grads[layer + "attention.self.key.bias"] = grad_attention_self_key_bias; del grad_attention_self_key_bias
    grad_attention_self_key_weight = aten.t.default(t_9); del t_9  # f32[384, 384]
    grads[layer + "attention.self.key.weight"] = grad_attention_self_key_weight; del grad_attention_self_key_weight
    view_23 = aten.view.default(mm_8, [16, T, 384]); del mm_8  # f32[16, T, 384]
    add_4 = aten.add.Tensor(add_3, view_23); del add_3, view_23  # f32[16, T, 384]
    transpose_8 = aten.transpose.int(mul_4, 1, 2); del mul_4  # f32[16, T, 12, 32] strides [384 * T, 32, 32 * T, 1]
    clone_3 = aten.clone.default(transpose_8, memory_format=torch.contiguous_format); del transpose_8  # f32[16, T, 12, 32]
    unsafe_view_6 = aten._unsafe_view.default(clone_3, [16, T, 384]); del clone_3  # f32[16, T, 384]
    view_24 = aten.view.default(unsafe_view_6, [16 * T, 384]); del unsafe_view_6  # f32[16 * T, 384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    attention_self_query_weight_t = aten.t.default(attention_self_query_weight)  # f32[384, 384] strides [1, 384]
    attention_self_query_weight_t_t = aten.t.default(attention_self_query_weight_t)  # f32[384, 384]
    mm_10 = aten.mm.default(view_24, attention_self_query_weight_t_t)  # f32[16 * T, 384]
    t_10 = aten.t.default(view_24)  # f32[384, 16 * T] strides [1, 384]
    mm_11 = aten.mm.default(t_10, view); del t_10, view  # f32[384, 384]
    t_11 = aten.t.default(mm_11); del mm_11  # f32[384, 384] strides [1, 384]
    sum_6 = aten.sum.dim_IntList(view_24, [0], True); del view_24  # f32[1, 384]
    grad_attention_self_query_bias = aten.view.default(sum_6, [384]); del sum_6  # f32[384]
    grads[layer + "attention.self.query.bias"] = grad_attention_self_query_bias; del grad_attention_self_query_bias
    grad_attention_self_query_weight = aten.t.default(t_11); del t_11  # f32[384, 384]
    grads[layer + "attention.self.query.weight"] = grad_attention_self_query_weight; del grad_attention_self_query_weight
    view_25 = aten.view.default(mm_10, [16, T, 384]); del mm_10  # f32[16, T, 384]
    add_5 = aten.add.Tensor(add_4, view_25); del add_4, view_25  # f32[16, T, 384]
    return add_5


def before_layer_backward(weights, batch, saved, grads, T, grad):
    # grad: f32[16, T, 384]
    [expand, add_1, native_layer_norm_1, native_layer_norm_2, div] = saved.pop("before_layer")
    mul = aten.mul.Tensor(grad, div); del div  # f32[16, T, 384]
    bert_embeddings_LayerNorm_weight = weights["bert.embeddings.LayerNorm.weight"]  # f32[384]
    bert_embeddings_LayerNorm_bias = weights["bert.embeddings.LayerNorm.bias"]  # f32[384]
    native_layer_norm_backward, grad_bert_embeddings_LayerNorm_weight, grad_bert_embeddings_LayerNorm_bias = aten.native_layer_norm_backward.default(mul, add_1, [384], native_layer_norm_1, native_layer_norm_2, bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, [True, True, True]); del mul, add_1, native_layer_norm_1, native_layer_norm_2  # f32[16, T, 384], f32[384], f32[384]
    grads["bert.embeddings.LayerNorm.weight"] = grad_bert_embeddings_LayerNorm_weight; del grad_bert_embeddings_LayerNorm_weight
    grads["bert.embeddings.LayerNorm.bias"] = grad_bert_embeddings_LayerNorm_bias; del grad_bert_embeddings_LayerNorm_bias
    sum_1 = aten.sum.dim_IntList(native_layer_norm_backward, [0], True)  # f32[1, T, 384]
    bert_embeddings_position_ids = weights["bert.embeddings.position_ids"]  # i64[1, 512]
    bert_embeddings_position_ids_slice = aten.slice.Tensor(bert_embeddings_position_ids, 1, 0, T)  # i64[1, T]
    grad_bert_embeddings_position_embeddings_weight = aten.embedding_dense_backward.default(sum_1, bert_embeddings_position_ids_slice, 512, -1, False); del sum_1  # f32[512, 384]
    grads["bert.embeddings.position_embeddings.weight"] = grad_bert_embeddings_position_embeddings_weight; del grad_bert_embeddings_position_embeddings_weight
    grad_bert_embeddings_token_type_embeddings_weight = aten.embedding_dense_backward.default(native_layer_norm_backward, expand, 2, -1, False); del expand  # f32[2, 384]
    grads["bert.embeddings.token_type_embeddings.weight"] = grad_bert_embeddings_token_type_embeddings_weight; del grad_bert_embeddings_token_type_embeddings_weight
    input_ids = batch["input_ids"]  # i64[16, T]
    grad_bert_embeddings_word_embeddings_weight = aten.embedding_dense_backward.default(native_layer_norm_backward, input_ids, 30522, 0, False); del native_layer_norm_backward  # f32[30522, 384]
    grads["bert.embeddings.word_embeddings.weight"] = grad_bert_embeddings_word_embeddings_weight; del grad_bert_embeddings_word_embeddings_weight


def before_layer_forward_1(weights, batch, saved, T):
    bert_embeddings_token_type_ids = weights["bert.embeddings.token_type_ids"]  # i64[1, 512]
    bert_embeddings_token_type_ids_expand = aten.expand.default(bert_embeddings_token_type_ids, [1, -1])  # i64[1, 512]
    bert_embeddings_position_ids = weights["bert.embeddings.position_ids"]  # i64[1, 512]
    bert_embeddings_position_ids_slice = aten.slice.Tensor(bert_embeddings_position_ids, 1, 0, T)  # i64[1, T]
    gather_1 = aten.gather.default(bert_embeddings_token_type_ids_expand, 1, bert_embeddings_position_ids_slice)  # i64[1, T]
    expand = aten.expand.default(gather_1, [16, T]); del gather_1  # i64[16, T] strides [0, 1]
    bert_embeddings_word_embeddings_weight = weights["bert.embeddings.word_embeddings.weight"]  # f32[30522, 384]
    input_ids = batch["input_ids"]  # i64[16, T]
    embedding = aten.embedding.default(bert_embeddings_word_embeddings_weight, input_ids, 0)  # f32[16, T, 384]
    bert_embeddings_token_type_embeddings_weight = weights["bert.embeddings.token_type_embeddings.weight"]  # f32[2, 384]
    embedding_1 = aten.embedding.default(bert_embeddings_token_type_embeddings_weight, expand)  # f32[16, T, 384]
    add = aten.add.Tensor(embedding, embedding_1); del embedding, embedding_1  # f32[16, T, 384]
    bert_embeddings_position_embeddings_weight = weights["bert.embeddings.position_embeddings.weight"]  # f32[512, 384]
    embedding_2 = aten.embedding.default(bert_embeddings_position_embeddings_weight, bert_embeddings_position_ids_slice)  # f32[1, T, 384]
    add_1 = aten.add.Tensor(add, embedding_2); del add, embedding_2  # f32[16, T, 384]
    bert_embeddings_LayerNorm_weight = weights["bert.embeddings.LayerNorm.weight"]  # f32[384]
    bert_embeddings_LayerNorm_bias = weights["bert.embeddings.LayerNorm.bias"]  # f32[384]
    native_layer_norm, native_layer_norm_1, native_layer_norm_2 = aten.native_layer_norm.default(add_1, [384], bert_embeddings_LayerNorm_weight, bert_embeddings_LayerNorm_bias, 1e-12)  # f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]
    empty_like = aten.empty_like.default(native_layer_norm)  # f32[16, T, 384]
    bernoulli = aten.bernoulli_.float(empty_like, 0.9); del empty_like  # f32[16, T, 384]
    div = aten.div_.Scalar(bernoulli, 0.9); del bernoulli  # f32[16, T, 384]
    mul = aten.mul.Tensor(native_layer_norm, div); del native_layer_norm  # f32[16, T, 384]
    attention_mask = batch["attention_mask"]  # i64[16, T]
    to_copy = aten._to_copy.default(attention_mask, dtype=torch.bool, device="cpu")  # bool[16, T]
    all_1 = aten.all.default(to_copy); del to_copy  # bool[]
    expect(aten._local_scalar_dense.default(all_1), True, "masking_utils.py, line 353"); del all_1
    saved["before_layer"] = [expand, add_1, native_layer_norm_1, native_layer_norm_2, div]
    return mul


def layer_forward_1(weights, layer, saved, T, x):
    # x: f32[16, T, 384]
    view = aten.view.default(x, [16 * T, 384])  # f32[16 * T, 384]
    attention_self_query_bias = weights[layer + "attention.self.query.bias"]  # f32[384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    attention_self_query_weight_t = aten.t.default(attention_self_query_weight)  # f32[384, 384] strides [1, 384]
    addmm = aten.addmm.default(attention_self_query_bias, view, attention_self_query_weight_t)  # f32[16 * T, 384]
    view_1 = aten.view.default(addmm, [16, T, 384]); del addmm  # f32[16, T, 384]
    view_2 = aten.view.default(view_1, [16, T, -1, 32]); del view_1  # f32[16, T, 12, 32]
    transpose = aten.transpose.int(view_2, 1, 2); del view_2  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    view_3 = aten.view.default(x, [16 * T, 384])  # f32[16 * T, 384]
    attention_self_key_bias = weights[layer + "attention.self.key.bias"]  # f32[384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_key_weight_t = aten.t.default(attention_self_key_weight)  # f32[384, 384] strides [1, 384]
    addmm_1 = aten.addmm.default(attention_self_key_bias, view_3, attention_self_key_weight_t)  # f32[16 * T, 384]
    view_4 = aten.view.default(addmm_1, [16, T, 384]); del addmm_1  # f32[16, T, 384]
    view_5 = aten.view.default(view_4, [16, T, -1, 32]); del view_4  # f32[16, T, 12, 32]
    transpose_1 = aten.transpose.int(view_5, 1, 2); del view_5  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    view_6 = aten.view.default(x, [16 * T, 384])  # f32[16 * T, 384]
    attention_self_value_bias = weights[layer + "attention.self.value.bias"]  # f32[384]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    attention_self_value_weight_t = aten.t.default(attention_self_value_weight)  # f32[384, 384] strides [1, 384]
    addmm_2 = aten.addmm.default(attention_self_value_bias, view_6, attention_self_value_weight_t)  # f32[16 * T, 384]
    view_7 = aten.view.default(addmm_2, [16, T, 384]); del addmm_2  # f32[16, T, 384]
    view_8 = aten.view.default(view_7, [16, T, -1, 32]); del view_7  # f32[16, T, 12, 32]
    transpose_2 = aten.transpose.int(view_8, 1, 2); del view_8  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    mul = aten.mul.Scalar(transpose, 0.4204482076268573); del transpose  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    transpose_3 = aten.transpose.int(transpose_1, -2, -1); del transpose_1  # f32[16, 12, 32, T] strides [384 * T, 32, 1, 384]
    mul_1 = aten.mul.Scalar(transpose_3, 0.4204482076268573); del transpose_3  # f32[16, 12, 32, T] strides [384 * T, 32, 1, 384]
    expand = aten.expand.default(mul, [16, 12, T, 32]); del mul  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    clone = aten.clone.default(expand, memory_format=torch.contiguous_format); del expand  # f32[16, 12, T, 32]
    unsafe_view = aten._unsafe_view.default(clone, [192, T, 32]); del clone  # f32[192, T, 32]
    expand_1 = aten.expand.default(mul_1, [16, 12, 32, T]); del mul_1  # f32[16, 12, 32, T] strides [384 * T, 32, 1, 384]
    clone_1 = aten.clone.default(expand_1, memory_format=torch.contiguous_format); del expand_1  # f32[16, 12, 32, T]
    unsafe_view_1 = aten._unsafe_view.default(clone_1, [192, 32, T]); del clone_1  # f32[192, 32, T]
    bmm = aten.bmm.default(unsafe_view, unsafe_view_1)  # f32[192, T, T]
    unsafe_view_2 = aten._unsafe_view.default(bmm, [16, 12, T, T]); del bmm  # f32[16, 12, T, T]
    safe_softmax = aten._safe_softmax.default(unsafe_view_2, -1); del unsafe_view_2  # f32[16, 12, T, T]
    empty_like = aten.empty_like.default(safe_softmax)  # f32[16, 12, T, T]
    bernoulli = aten.bernoulli_.float(empty_like, 0.9); del empty_like  # f32[16, 12, T, T]
    div = aten.div_.Scalar(bernoulli, 0.9); del bernoulli  # f32[16, 12, T, T]
    mul_2 = aten.mul.Tensor(safe_softmax, div)  # f32[16, 12, T, T]
    expand_2 = aten.expand.default(mul_2, [16, 12, T, T]); del mul_2  # f32[16, 12, T, T]
    view_9 = aten.view.default(expand_2, [192, T, T]); del expand_2  # f32[192, T, T]
    expand_3 = aten.expand.default(transpose_2, [16, 12, T, 32]); del transpose_2  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    clone_2 = aten.clone.default(expand_3, memory_format=torch.contiguous_format); del expand_3  # f32[16, 12, T, 32]
    unsafe_view_3 = aten._unsafe_view.default(clone_2, [192, T, 32]); del clone_2  # f32[192, T, 32]
    bmm_1 = aten.bmm.default(view_9, unsafe_view_3)  # f32[192, T, 32]
    unsafe_view_4 = aten._unsafe_view.default(bmm_1, [16, 12, T, 32]); del bmm_1  # f32[16, 12, T, 32]
    transpose_4 = aten.transpose.int(unsafe_view_4, 1, 2); del unsafe_view_4  # f32[16, T, 12, 32] strides [384 * T, 32, 32 * T, 1]
    clone_3 = aten.clone.default(transpose_4, memory_format=torch.contiguous_format); del transpose_4  # f32[16, T, 12, 32]
    view_10 = aten.view.default(clone_3, [16, T, -1]); del clone_3  # f32[16, T, 384]
    view_11 = aten.view.default(view_10, [16 * T, 384]); del view_10  # f32[16 * T, 384]
    attention_output_dense_bias = weights[layer + "attention.output.dense.bias"]  # f32[384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    attention_output_dense_weight_t = aten.t.default(attention_output_dense_weight)  # f32[384, 384] strides [1, 384]
    addmm_3 = aten.addmm.default(attention_output_dense_bias, view_11, attention_output_dense_weight_t)  # f32[16 * T, 384]
    view_12 = aten.view.default(addmm_3, [16, T, 384]); del addmm_3  # f32[16, T, 384]
    empty_like_1 = aten.empty_like.default(view_12)  # f32[16, T, 384]
    bernoulli_1 = aten.bernoulli_.float(empty_like_1, 0.9); del empty_like_1  # f32[16, T, 384]
    div_1 = aten.div_.Scalar(bernoulli_1, 0.9); del bernoulli_1  # f32[16, T, 384]
    mul_3 = aten.mul.Tensor(view_12, div_1); del view_12  # f32[16, T, 384]
    add = aten.add.Tensor(mul_3, x); del mul_3  # f32[16, T, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    native_layer_norm, native_layer_norm_1, native_layer_norm_2 = aten.native_layer_norm.default(add, [384], attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, 1e-12)  # f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]
    view_13 = aten.view.default(native_layer_norm, [16 * T, 384])  # f32[16 * T, 384]
    intermediate_dense_bias = weights[layer + "intermediate.dense.bias"]  # f32[1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    intermediate_dense_weight_t = aten.t.default(intermediate_dense_weight)  # f32[384, 1536] strides [1, 384]
    addmm_4 = aten.addmm.default(intermediate_dense_bias, view_13, intermediate_dense_weight_t)  # f32[16 * T, 1536]
    view_14 = aten.view.default(addmm_4, [16, T, 1536]); del addmm_4  # f32[16, T, 1536]
    gelu = aten.gelu.default(view_14)  # f32[16, T, 1536]
    view_15 = aten.view.default(gelu, [16 * T, 1536]); del gelu  # f32[16 * T, 1536]
    output_dense_bias = weights[layer + "output.dense.bias"]  # f32[384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    output_dense_weight_t = aten.t.default(output_dense_weight)  # f32[1536, 384] strides [1, 1536]
    addmm_5 = aten.addmm.default(output_dense_bias, view_15, output_dense_weight_t)  # f32[16 * T, 384]
    view_16 = aten.view.default(addmm_5, [16, T, 384]); del addmm_5  # f32[16, T, 384]
    empty_like_2 = aten.empty_like.default(view_16)  # f32[16, T, 384]
    bernoulli_2 = aten.bernoulli_.float(empty_like_2, 0.9); del empty_like_2  # f32[16, T, 384]
    div_2 = aten.div_.Scalar(bernoulli_2, 0.9); del bernoulli_2  # f32[16, T, 384]
    mul_4 = aten.mul.Tensor(view_16, div_2); del view_16  # f32[16, T, 384]
    add_1 = aten.add.Tensor(mul_4, native_layer_norm); del mul_4, native_layer_norm  # f32[16, T, 384]
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    native_layer_norm_3, native_layer_norm_4, native_layer_norm_5 = aten.native_layer_norm.default(add_1, [384], output_LayerNorm_weight, output_LayerNorm_bias, 1e-12)  # f32[16, T, 384], f32[16, T, 1], f32[16, T, 1]
    saved[layer] = [view, view_3, view_6, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_1, native_layer_norm_4, native_layer_norm_5]
    return native_layer_norm_3


def layer_backward_1(weights, layer, saved, grads, T, grad):
    # grad: f32[16, T, 384]
    [view, view_3, view_6, unsafe_view, unsafe_view_1, safe_softmax, div, view_9, unsafe_view_3, view_11, div_1, add, native_layer_norm_1, native_layer_norm_2, view_13, view_14, view_15, div_2, add_1, native_layer_norm_4, native_layer_norm_5] = saved.pop(layer)
    output_LayerNorm_weight = weights[layer + "output.LayerNorm.weight"]  # f32[384]
    output_LayerNorm_bias = weights[layer + "output.LayerNorm.bias"]  # f32[384]
    native_layer_norm_backward, grad_output_LayerNorm_weight, grad_output_LayerNorm_bias = aten.native_layer_norm_backward.default(grad, add_1, [384], native_layer_norm_4, native_layer_norm_5, output_LayerNorm_weight, output_LayerNorm_bias, [True, True, True]); del add_1, native_layer_norm_4, native_layer_norm_5  # f32[16, T, 384], f32[384], f32[384]
    grads[layer + "output.LayerNorm.weight"] = grad_output_LayerNorm_weight; del grad_output_LayerNorm_weight
    grads[layer + "output.LayerNorm.bias"] = grad_output_LayerNorm_bias; del grad_output_LayerNorm_bias
    mul = aten.mul.Tensor(native_layer_norm_backward, div_2); del div_2  # f32[16, T, 384]
    view_1 = aten.view.default(mul, [16 * T, 384]); del mul  # f32[16 * T, 384]
    output_dense_weight = weights[layer + "output.dense.weight"]  # f32[384, 1536]
    output_dense_weight_t = aten.t.default(output_dense_weight)  # f32[1536, 384] strides [1, 1536]
    output_dense_weight_t_t = aten.t.default(output_dense_weight_t)  # f32[384, 1536]
    mm = aten.mm.default(view_1, output_dense_weight_t_t)  # f32[16 * T, 1536]
    t = aten.t.default(view_1)  # f32[384, 16 * T] strides [1, 384]
    mm_1 = aten.mm.default(t, view_15); del t, view_15  # f32[384, 1536]
    t_1 = aten.t.default(mm_1); del mm_1  # f32[1536, 384] strides [1, 1536]
    sum_1 = aten.sum.dim_IntList(view_1, [0], True); del view_1  # f32[1, 384]
    grad_output_dense_bias = aten.view.default(sum_1, [384]); del sum_1  # f32[384]
    grads[layer + "output.dense.bias"] = grad_output_dense_bias; del grad_output_dense_bias
    grad_output_dense_weight = aten.t.default(t_1); del t_1  # f32[384, 1536]
    grads[layer + "output.dense.weight"] = grad_output_dense_weight; del grad_output_dense_weight
    view_2 = aten.view.default(mm, [16, T, 1536]); del mm  # f32[16, T, 1536]
    gelu_backward = aten.gelu_backward.default(view_2, view_14); del view_2, view_14  # f32[16, T, 1536]
    view_4 = aten.view.default(gelu_backward, [16 * T, 1536]); del gelu_backward  # f32[16 * T, 1536]
    intermediate_dense_weight = weights[layer + "intermediate.dense.weight"]  # f32[1536, 384]
    intermediate_dense_weight_t = aten.t.default(intermediate_dense_weight)  # f32[384, 1536] strides [1, 384]
    intermediate_dense_weight_t_t = aten.t.default(intermediate_dense_weight_t)  # f32[1536, 384]
    mm_2 = aten.mm.default(view_4, intermediate_dense_weight_t_t)  # f32[16 * T, 384]
    t_2 = aten.t.default(view_4)  # f32[1536, 16 * T] strides [1, 1536]
    mm_3 = aten.mm.default(t_2, view_13); del t_2, view_13  # f32[1536, 384]
    t_3 = aten.t.default(mm_3); del mm_3  # f32[384, 1536] strides [1, 384]
    sum_2 = aten.sum.dim_IntList(view_4, [0], True); del view_4  # f32[1, 1536]
    grad_intermediate_dense_bias = aten.view.default(sum_2, [1536]); del sum_2  # f32[1536]
    grads[layer + "intermediate.dense.bias"] = grad_intermediate_dense_bias; del grad_intermediate_dense_bias
    grad_intermediate_dense_weight = aten.t.default(t_3); del t_3  # f32[1536, 384]
    grads[layer + "intermediate.dense.weight"] = grad_intermediate_dense_weight; del grad_intermediate_dense_weight
    view_5 = aten.view.default(mm_2, [16, T, 384]); del mm_2  # f32[16, T, 384]
    add_2 = aten.add.Tensor(native_layer_norm_backward, view_5); del native_layer_norm_backward, view_5  # f32[16, T, 384]
    attention_output_LayerNorm_weight = weights[layer + "attention.output.LayerNorm.weight"]  # f32[384]
    attention_output_LayerNorm_bias = weights[layer + "attention.output.LayerNorm.bias"]  # f32[384]
    native_layer_norm_backward_1, grad_attention_output_LayerNorm_weight, grad_attention_output_LayerNorm_bias = aten.native_layer_norm_backward.default(add_2, add, [384], native_layer_norm_1, native_layer_norm_2, attention_output_LayerNorm_weight, attention_output_LayerNorm_bias, [True, True, True]); del add_2, add, native_layer_norm_1, native_layer_norm_2  # f32[16, T, 384], f32[384], f32[384]
    grads[layer + "attention.output.LayerNorm.weight"] = grad_attention_output_LayerNorm_weight; del grad_attention_output_LayerNorm_weight
    grads[layer + "attention.output.LayerNorm.bias"] = grad_attention_output_LayerNorm_bias; del grad_attention_output_LayerNorm_bias
    mul_1 = aten.mul.Tensor(native_layer_norm_backward_1, div_1); del div_1  # f32[16, T, 384]
    view_7 = aten.view.default(mul_1, [16 * T, 384]); del mul_1  # f32[16 * T, 384]
    attention_output_dense_weight = weights[layer + "attention.output.dense.weight"]  # f32[384, 384]
    attention_output_dense_weight_t = aten.t.default(attention_output_dense_weight)  # f32[384, 384] strides [1, 384]
    attention_output_dense_weight_t_t = aten.t.default(attention_output_dense_weight_t)  # f32[384, 384]
    mm_4 = aten.mm.default(view_7, attention_output_dense_weight_t_t)  # f32[16 * T, 384]
    t_4 = aten.t.default(view_7)  # f32[384, 16 * T] strides [1, 384]
    mm_5 = aten.mm.default(t_4, view_11); del t_4, view_11  # f32[384, 384]
    t_5 = aten.t.default(mm_5); del mm_5  # f32[384, 384] strides [1, 384]
    sum_3 = aten.sum.dim_IntList(view_7, [0], True); del view_7  # f32[1, 384]
    grad_attention_output_dense_bias = aten.view.default(sum_3, [384]); del sum_3  # f32[384]
    grads[layer + "attention.output.dense.bias"] = grad_attention_output_dense_bias; del grad_attention_output_dense_bias
    grad_attention_output_dense_weight = aten.t.default(t_5); del t_5  # f32[384, 384]
    grads[layer + "attention.output.dense.weight"] = grad_attention_output_dense_weight; del grad_attention_output_dense_weight
    view_8 = aten.view.default(mm_4, [16, T, 384]); del mm_4  # f32[16, T, 384]
    view_10 = aten.view.default(view_8, [16, T, 12, 32]); del view_8  # f32[16, T, 12, 32]
    transpose = aten.transpose.int(view_10, 1, 2); del view_10  # f32[16, 12, T, 32] strides [384 * T, 32, 384, 1]
    clone = aten.clone.default(transpose, memory_format=torch.contiguous_format); del transpose  # f32[16, 12, T, 32]
    unsafe_view_2 = aten._unsafe_view.default(clone, [192, T, 32]); del clone  # f32[192, T, 32]
    transpose_1 = aten.transpose.int(view_9, 1, 2); del view_9  # f32[192, T, T] strides [T * T, 1, T]
    bmm = aten.bmm.default(transpose_1, unsafe_view_2); del transpose_1  # f32[192, T, 32]
    transpose_2 = aten.transpose.int(unsafe_view_3, 1, 2); del unsafe_view_3  # f32[192, 32, T] strides [32 * T, 1, 32]
    bmm_1 = aten.bmm.default(unsafe_view_2, transpose_2); del unsafe_view_2, transpose_2  # f32[192, T, T]
    view_12 = aten.view.default(bmm, [16, 12, T, 32]); del bmm  # f32[16, 12, T, 32]
    view_16 = aten.view.default(bmm_1, [16, 12, T, T]); del bmm_1  # f32[16, 12, T, T]
    mul_2 = aten.mul.Tensor(view_16, div); del view_16, div  # f32[16, 12, T, T]
    softmax_backward_data = aten._softmax_backward_data.default(mul_2, safe_softmax, -1, torch.float32); del mul_2, safe_softmax  # f32[16, 12, T, T]
    view_17 = aten.view.default(softmax_backward_data, [192, T, T]); del softmax_backward_data  # f32[192, T, T]
    transpose_3 = aten.transpose.int(unsafe_view, 1, 2); del unsafe_view  # f32[192, 32, T] strides [32 * T, 1, 32]
    bmm_2 = aten.bmm.default(transpose_3, view_17); del transpose_3  # f32[192, 32, T]
    transpose_4 = aten.transpose.int(unsafe_view_1, 1, 2); del unsafe_view_1  # f32[192, T, 32] strides [32 * T, 1, T]
    bmm_3 = aten.bmm.default(view_17, transpose_4); del view_17, transpose_4  # f32[192, T, 32]
    view_18 = aten.view.default(bmm_2, [16, 12, 32, T]); del bmm_2  # f32[16, 12, 32, T]
    view_19 = aten.view.default(bmm_3, [16, 12, T, 32]); del bmm_3  # f32[16, 12, T, 32]
    mul_3 = aten.mul.Scalar(view_18, 0.4204482076268573); del view_18  # f32[16, 12, 32, T]
    transpose_5 = aten.transpose.int(mul_3, -2, -1); del mul_3  # f32[16, 12, T, 32] strides [384 * T, 32 * T, 1, T]
    mul_4 = aten.mul.Scalar(view_19, 0.4204482076268573); del view_19  # f32[16, 12, T, 32]
    transpose_6 = aten.transpose.int(view_12, 1, 2); del view_12  # f32[16, T, 12, 32] strides [384 * T, 32, 32 * T, 1]
    clone_1 = aten.clone.default(transpose_6, memory_format=torch.contiguous_format); del transpose_6  # f32[16, T, 12, 32]
    unsafe_view_4 = aten._unsafe_view.default(clone_1, [16, T, 384]); del clone_1  # f32[16, T, 384]
    view_20 = aten.view.default(unsafe_view_4, [16 * T, 384]); del unsafe_view_4  # f32[16 * T, 384]
    attention_self_value_weight = weights[layer + "attention.self.value.weight"]  # f32[384, 384]
    attention_self_value_weight_t = aten.t.default(attention_self_value_weight)  # f32[384, 384] strides [1, 384]
    attention_self_value_weight_t_t = aten.t.default(attention_self_value_weight_t)  # f32[384, 384]
    mm_6 = aten.mm.default(view_20, attention_self_value_weight_t_t)  # f32[16 * T, 384]
    t_6 = aten.t.default(view_20)  # f32[384, 16 * T] strides [1, 384]
    mm_7 = aten.mm.default(t_6, view_6); del t_6, view_6  # f32[384, 384]
    t_7 = aten.t.default(mm_7); del mm_7  # f32[384, 384] strides [1, 384]
    sum_4 = aten.sum.dim_IntList(view_20, [0], True); del view_20  # f32[1, 384]
    grad_attention_self_value_bias = aten.view.default(sum_4, [384]); del sum_4  # f32[384]
    grads[layer + "attention.self.value.bias"] = grad_attention_self_value_bias; del grad_attention_self_value_bias
    grad_attention_self_value_weight = aten.t.default(t_7); del t_7  # f32[384, 384]
    grads[layer + "attention.self.value.weight"] = grad_attention_self_value_weight; del grad_attention_self_value_weight
    view_21 = aten.view.default(mm_6, [16, T, 384]); del mm_6  # f32[16, T, 384]
    add_3 = aten.add.Tensor(native_layer_norm_backward_1, view_21); del native_layer_norm_backward_1, view_21  # f32[16, T, 384]
    transpose_7 = aten.transpose.int(transpose_5, 1, 2); del transpose_5  # f32[16, T, 12, 32] strides [384 * T, 1, 32 * T, T]
    view_22 = aten.view.default(transpose_7, [16, T, 384]); del transpose_7  # f32[16, T, 384] strides [384 * T, 1, T]
    clone_2 = aten.clone.default(view_22, memory_format=torch.contiguous_format); del view_22  # f32[16, T, 384]
    unsafe_view_5 = aten._unsafe_view.default(clone_2, [16 * T, 384]); del clone_2  # f32[16 * T, 384]
    attention_self_key_weight = weights[layer + "attention.self.key.weight"]  # f32[384, 384]
    attention_self_key_weight_t = aten.t.default(attention_self_key_weight)  # f32[384, 384] strides [1, 384]
    attention_self_key_weight_t_t = aten.t.default(attention_self_key_weight_t)  # f32[384, 384]
    mm_8 = aten.mm.default(unsafe_view_5, attention_self_key_weight_t_t)  # f32[16 * T, 384]
    t_8 = aten.t.default(unsafe_view_5)  # f32[384, 16 * T] strides [1, 384]
    mm_9 = aten.mm.default(t_8, view_3); del t_8, view_3  # f32[384, 384]
    t_9 = aten.t.default(mm_9); del mm_9  # f32[384, 384] strides [1, 384]
    sum_5 = aten.sum.dim_IntList(unsafe_view_5, [0], True); del unsafe_view_5  # f32[1, 384]
    grad_attention_self_key_bias = aten.view.default(sum_5, [384]); del sum_5  # f32[384]
    grads[layer + "attention.self.key.bias"] = grad_attention_self_key_bias; del grad_attention_self_key_bias
    grad_attention_self_key_weight = aten.t.default(t_9); del t_9  # f32[384, 384]
    grads[layer + "attention.self.key.weight"] = grad_attention_self_key_weight; del grad_attention_self_key_weight
    view_23 = aten.view.default(mm_8, [16, T, 384]); del mm_8  # f32[16, T, 384]
    add_4 = aten.add.Tensor(add_3, view_23); del add_3, view_23  # f32[16, T, 384]
    transpose_8 = aten.transpose.int(mul_4, 1, 2); del mul_4  # f32[16, T, 12, 32] strides [384 * T, 32, 32 * T, 1]
    clone_3 = aten.clone.default(transpose_8, memory_format=torch.contiguous_format); del transpose_8  # f32[16, T, 12, 32]
    unsafe_view_6 = aten._unsafe_view.default(clone_3, [16, T, 384]); del clone_3  # f32[16, T, 384]
    view_24 = aten.view.default(unsafe_view_6, [16 * T, 384]); del unsafe_view_6  # f32[16 * T, 384]
    attention_self_query_weight = weights[layer + "attention.self.query.weight"]  # f32[384, 384]
    attention_self_query_weight_t = aten.t.default(attention_self_query_weight)  # f32[384, 384] strides [1, 384]
    attention_self_query_weight_t_t = aten.t.default(attention_self_query_weight_t)  # f32[384, 384]
    mm_10 = aten.mm.default(view_24, attention_self_query_weight_t_t)  # f32[16 * T, 384]
    t_10 = aten.t.default(view_24)  # f32[384, 16 * T] strides [1, 384]
    mm_11 = aten.mm.default(t_10, view); del t_10, view  # f32[384, 384]
    t_11 = aten.t.default(mm_11); del mm_11  # f32[384, 384] strides [1, 384]
    sum_6 = aten.sum.dim_IntList(view_24, [0], True); del view_24  # f32[1, 384]
    grad_attention_self_query_bias = aten.view.default(sum_6, [384]); del sum_6  # f32[384]
    grads[layer + "attention.self.query.bias"] = grad_attention_self_query_bias; del grad_attention_self_query_bias
    grad_attention_self_query_weight = aten.t.default(t_11); del t_11  # f32[384, 384]
    grads[layer + "attention.self.query.weight"] = grad_attention_self_query_weight; del grad_attention_self_query_weight
    view_25 = aten.view.default(mm_10, [16, T, 384]); del mm_10  # f32[16, T, 384]
    add_5 = aten.add.Tensor(add_4, view_25); del add_4, view_25  # f32[16, T, 384]
    return add_5


def model_branches(batch, T):
    attention_mask = batch["attention_mask"]  # i64[16, T]
    to_copy = aten._to_copy.default(attention_mask, dtype=torch.bool, device="cpu")  # bool[16, T]
    is_so = aten.all.default(to_copy); del to_copy  # bool[]
    return is_so


@torch.no_grad()
def forward(weights, batch):
    T = batch["input_ids"].shape[1]
    outputs, saved = {}, {}
    if model_branches(batch, T):  # the second variant
        x = before_layer_forward_1(weights, batch, saved, T)
        for i in range(6):
            layer = f"bert.encoder.layer.{i}."
            x = layer_forward_1(weights, layer, saved, T, x)
        after_layer_forward(weights, batch, saved, outputs, T, x)
        del x
        return outputs, saved | {"variant": 2, "sizes": [T]}
    mul, expand_1 = before_layer_forward(weights, batch, saved, T)
    for i in range(6):
        layer = f"bert.encoder.layer.{i}."
        mul = layer_forward(weights, layer, saved, T, mul, expand_1)
    del expand_1
    after_layer_forward(weights, batch, saved, outputs, T, mul)
    del mul
    return outputs, saved | {"sizes": [T]}


@torch.no_grad()
def backward(weights, batch, saved, grad_outputs):
    [T] = dict.pop(saved, "sizes")
    grads = {}
    if dict.pop(saved, "variant", 1) == 2:  # the second variant
        grad = after_layer_backward(weights, batch, saved, grad_outputs, grads, T)
        for i in reversed(range(6)):
            layer = f"bert.encoder.layer.{i}."
            grad = layer_backward_1(weights, layer, saved, grads, T, grad)
        before_layer_backward(weights, batch, saved, grads, T, grad)
        del grad
        return grads
    grad = after_layer_backward(weights, batch, saved, grad_outputs, grads, T)
    for i in reversed(range(6)):
        layer = f"bert.encoder.layer.{i}."
        grad = layer_backward(weights, layer, saved, grads, T, grad)
    before_layer_backward(weights, batch, saved, grads, T, grad)
    del grad
    return grads


CASTS = {key.partition(":cast")[0] for key in HALVES["uses"] if ":cast" in key}


@torch.no_grad()
def step(weights, batch, grad_loss, groups):
    """The two halves in a row, with what autocast and autograd do around them in training. Do not edit."""
    weights = weights | {name + ":cast": weights[name].to(getattr(torch, HALVES["autocast"])) for name in CASTS}
    outputs, saved = forward(weights, batch)
    first = outputs[next(iter(HALVES["grad_outputs"]))]
    loss = first.sum() if first.dim() else first.clone()
    grad_outputs = {name: batch.get("grad:" + name, grad_loss) for name in HALVES["grad_outputs"]}
    uses, terms, grads = backward(weights, batch, saved, grad_outputs), {}, {}
    for key in filter(uses.__contains__, HALVES["uses"]):
        term = key.partition("#")[0] if ":cast" in key else key  # a cast's uses are added up before it is undone
        terms[term] = terms[term] + uses.pop(key) if term in terms else uses.pop(key)
    for term in list(terms):
        name, grad = term.partition("#")[0].removesuffix(":cast"), terms.pop(term)
        grad = grad.to(weights[name].dtype) if ":cast" in term else grad
        grad = grads[name] + grad if name in grads else grad
        if name in weights and grad.stride() != weights[name].stride():
            grad = grad.new_empty_strided(grad.shape, weights[name].stride()).copy_(grad)
        grads[name] = grad
    return loss, grads


def update(groups):
    """AdamW's step, in place. A group has the optimizer's options, and the lists "params", "grads", "exp_avg", "exp_avg_sq", "step"."""
    for group in groups:
        lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
        for n, (param, grad) in enumerate(zip(group["params"], group["grads"])):
            first, second, count = group["exp_avg"][n], group["exp_avg_sq"][n], group["step"][n].add_(1).item()
            if group["maximize"]:
                grad = grad.neg()
            if decay and group["decoupled_weight_decay"]:
                param.mul_(1 - lr * decay)
            elif decay:
                grad = grad.add(param, alpha=decay)
            first.lerp_(grad, 1 - beta1)
            second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            if group["amsgrad"]:
                second = torch.maximum(group["max_exp_avg_sq"][n], second, out=group["max_exp_avg_sq"][n])
            divisor = second.sqrt().div_((1 - beta2**count) ** 0.5).add_(group["eps"])
            param.addcdiv_(first, divisor, value=-(lr / (1 - beta1**count)))
