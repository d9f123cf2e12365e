"""The benchmarks, by the name that `--op` takes."""

from benchmarks.ops import (
    attention,
    attention_block,
    grouped_matmul,
    lstm,
    models,
    residual_norm,
    rms_norm,
    softmax_dropout,
    steps,
    swiglu,
    varlen,
)

BENCHMARKS = {
    "bert_body": models.BERT_BODY,
    "attention": attention.BENCHMARK,
    "varlen_attn": varlen.BENCHMARK,
    "attention_block": attention_block.BENCHMARK,
    "softmax_dropout": softmax_dropout.BENCHMARK,
    "lstm": lstm.BENCHMARK,
    "rms_norm": rms_norm.BENCHMARK,
    "rms_norm_backward_quant": rms_norm.QUANTISED,
    "dropout_add_layer_norm": residual_norm.LAYER_NORM,
    "dropout_add_rms_norm": residual_norm.RMS_NORM,
    "grouped_matmul": grouped_matmul.BENCHMARK,
    "grouped_matmul_add": grouped_matmul.ADD,
    "swiglu": swiglu.BENCHMARK,
    "step_encoder": steps.ENCODER,
    "step_experts": steps.EXPERTS,
    "step_tagger": steps.TAGGER,
    "step_bert": models.BERT,
    "step_minilm": models.MINILM,
    "step_modernbert": models.MODERNBERT,
    "step_llama_lora": models.LLAMA_LORA,
}
