// What the model takes and gives, and the steps that compute it. <runtime/model.h> explains the tables.
#include <runtime/model.h>

#include <stitch/index.cuh>

stitch::Step* stitch_make_model_model_layers_0_self_attn_q_k_v_proj_weight();
stitch::Step* stitch_make_model_model_layers_0_mlp_gate_up_proj_weight();
stitch::Step* stitch_make_remainder();
stitch::Step* stitch_make_model_model_layers_0_input_layernorm_mul();
stitch::Step* stitch_make_model_model_rotary_emb_cos();
stitch::Step* stitch_make_model_model_rotary_emb_sin();
stitch::Step* stitch_make_model_model_layers_0_self_attn_q_k_v_proj();
stitch::Step* stitch_make_model_model_layers_0_self_attn_attention();
stitch::Step* stitch_make_model_model_layers_0_self_attn();
stitch::Step* stitch_make_model_model_layers_0_self_attn_attention_2();
stitch::Step* stitch_make_model_model_layers_0_self_attn_o_proj();
stitch::Step* stitch_make_model_model_layers_0_post_attention_layernorm();
stitch::Step* stitch_make_model_model_layers_0_mlp_gate_up_proj();
stitch::Step* stitch_make_model_model_layers_0_mlp_down_proj();
stitch::Step* stitch_make_model_lm_head();

namespace stitch::model {

const char kArch[] = "sm_90";
const int kPackingStepCount = 2;

const Table<stitch_symbol> kSymbols = {
    {"length", 1, 12, 1},
};

const Table<stitch_tensor> kTensors = {
    {"tokens", STITCH_INPUT, "int64", 2, 0, 0},  // 0
    {"start", STITCH_INPUT, "int64", 1, 0, 0},  // 1
    {"padding", STITCH_INPUT, "int64", 1, 0, 0},  // 2
    {"model_lm_head", STITCH_OUTPUT, "float32", 2, 0, 0},  // 3
    {"model.model.embed_tokens.weight", STITCH_WEIGHT, "float32", 2, 0, 0},  // 4
    {"model.model.layers.0.self_attn.q_proj.weight", STITCH_WEIGHT, "float32", 2, 0, 1},  // 5
    {"model.model.layers.0.self_attn.k_proj.weight", STITCH_WEIGHT, "float32", 2, 0, 1},  // 6
    {"model.model.layers.0.self_attn.v_proj.weight", STITCH_WEIGHT, "float32", 2, 0, 1},  // 7
    {"model.model.layers.0.self_attn.o_proj.weight", STITCH_WEIGHT, "float32", 2, 0, 0},  // 8
    {"model.model.layers.0.mlp.gate_proj.weight", STITCH_WEIGHT, "float32", 2, 0, 1},  // 9
    {"model.model.layers.0.mlp.up_proj.weight", STITCH_WEIGHT, "float32", 2, 0, 1},  // 10
    {"model.model.layers.0.mlp.down_proj.weight", STITCH_WEIGHT, "float32", 2, 0, 0},  // 11
    {"model.model.layers.0.input_layernorm.weight", STITCH_WEIGHT, "float32", 1, 0, 0},  // 12
    {"model.model.layers.0.post_attention_layernorm.weight", STITCH_WEIGHT, "float32", 1, 0, 0},  // 13
    {"model.model.norm.weight", STITCH_WEIGHT, "float32", 1, 0, 0},  // 14
    {"model.lm_head.weight", STITCH_WEIGHT, "float32", 2, 0, 0},  // 15
    {"model.model.rotary_emb.inv_freq", STITCH_WEIGHT, "float32", 1, 0, 0},  // 16
    {"keys_0", STITCH_STATE, "float32", 4, 1, 0},  // 17
    {"values_0", STITCH_STATE, "float32", 4, 1, 0},  // 18
    {"model.model.layers.0.self_attn.q_proj.weight@2409581a39fff0b1", STITCH_PACKED, "uint8", 1, 0, 0},  // 19
    {"model.model.layers.0.mlp.gate_proj.weight@710f0db5d88b0a7d", STITCH_PACKED, "uint8", 1, 0, 0},  // 20
};

const Table<Block> kBlocks = {
    {Phase::kRun, 4, 4},  // 21: model_model_layers_0_self_attn_q_k_v_proj.workspace
    {Phase::kRun, 5, 5},  // 22: model_model_layers_0_self_attn_attention.workspace
    {Phase::kRun, 7, 7},  // 23: model_model_layers_0_self_attn_attention_2.workspace
    {Phase::kRun, 8, 8},  // 24: model_model_layers_0_self_attn_o_proj.workspace
    {Phase::kRun, 10, 10},  // 25: model_model_layers_0_mlp_gate_up_proj.workspace
    {Phase::kRun, 11, 11},  // 26: model_model_layers_0_mlp_down_proj.workspace
    {Phase::kRun, 13, 13},  // 27: model_lm_head.workspace
    {Phase::kRun, 6, 7},  // 28: model_model_layers_0_self_attn_attention_18
    {Phase::kRun, 11, 12},  // 29: model_model_layers_0_add_2
    {Phase::kRun, 0, 5},  // 30: remainder
    {Phase::kRun, 7, 8},  // 31: model_model_layers_0_self_attn_attention_19
    {Phase::kRun, 9, 10},  // 32: model_model_layers_0_post_attention_layernorm_mul_3
    {Phase::kRun, 12, 13},  // 33: model_model_norm_mul_3
    {Phase::kRun, 1, 8},  // 34: model_model_embed_tokens
    {Phase::kRun, 10, 11},  // 35: model_model_layers_0_mlp_mul
    {Phase::kRun, 1, 4},  // 36: model_model_layers_0_input_layernorm_mul_3
    {Phase::kRun, 5, 6},  // 37: model_model_layers_0_self_attn_attention_6
    {Phase::kRun, 8, 11},  // 38: model_model_layers_0_add
    {Phase::kRun, 2, 4},  // 39: model_model_rotary_emb_cos
    {Phase::kRun, 3, 4},  // 40: model_model_rotary_emb_sin
    {Phase::kRun, 4, 5},  // 41: model_model_layers_0_self_attn_add
};

const Table<const char*> kStepNames = {
    "model_model_layers_0_self_attn_q_k_v_proj_weight",
    "model_model_layers_0_mlp_gate_up_proj_weight",
    "remainder",
    "model_model_layers_0_input_layernorm_mul",
    "model_model_rotary_emb_cos",
    "model_model_rotary_emb_sin",
    "model_model_layers_0_self_attn_q_k_v_proj",
    "model_model_layers_0_self_attn_attention",
    "model_model_layers_0_self_attn",
    "model_model_layers_0_self_attn_attention_2",
    "model_model_layers_0_self_attn_o_proj",
    "model_model_layers_0_post_attention_layernorm",
    "model_model_layers_0_mlp_gate_up_proj",
    "model_model_layers_0_mlp_down_proj",
    "model_model_norm",
    "model_lm_head",
};

const Table<StepRow> kSteps = {
    {stitch_make_model_model_layers_0_self_attn_q_k_v_proj_weight, 0, 4, kNoStorage},  // model_model_layers_0_self_attn_q_k_v_proj_weight
    {stitch_make_model_model_layers_0_mlp_gate_up_proj_weight, 4, 3, kNoStorage},  // model_model_layers_0_mlp_gate_up_proj_weight
    {stitch_make_remainder, 7, 2, kNoStorage},  // remainder
    {stitch_make_model_model_layers_0_input_layernorm_mul, 9, 5, kNoStorage},  // model_model_layers_0_input_layernorm_mul
    {stitch_make_model_model_rotary_emb_cos, 14, 4, kNoStorage},  // model_model_rotary_emb_cos
    {stitch_make_model_model_rotary_emb_sin, 18, 4, kNoStorage},  // model_model_rotary_emb_sin
    {stitch_make_model_model_layers_0_self_attn_q_k_v_proj, 22, 10, 21},  // model_model_layers_0_self_attn_q_k_v_proj
    {stitch_make_model_model_layers_0_self_attn_attention, 32, 5, 22},  // model_model_layers_0_self_attn_attention
    {stitch_make_model_model_layers_0_self_attn, 37, 2, kNoStorage},  // model_model_layers_0_self_attn
    {stitch_make_model_model_layers_0_self_attn_attention_2, 39, 3, 23},  // model_model_layers_0_self_attn_attention_2
    {stitch_make_model_model_layers_0_self_attn_o_proj, 42, 4, 24},  // model_model_layers_0_self_attn_o_proj
    {stitch_make_model_model_layers_0_post_attention_layernorm, 46, 3, kNoStorage},  // model_model_layers_0_post_attention_layernorm
    {stitch_make_model_model_layers_0_mlp_gate_up_proj, 49, 3, 25},  // model_model_layers_0_mlp_gate_up_proj
    {stitch_make_model_model_layers_0_mlp_down_proj, 52, 4, 26},  // model_model_layers_0_mlp_down_proj
    {stitch_make_model_model_layers_0_post_attention_layernorm, 56, 3, kNoStorage},  // model_model_norm
    {stitch_make_model_lm_head, 59, 3, 27},  // model_lm_head
};

const Table<int> kBufferStorages = {
    5, 6, 7, 19,  // model_model_layers_0_self_attn_q_k_v_proj_weight
    9, 10, 20,  // model_model_layers_0_mlp_gate_up_proj_weight
    1, 30,  // remainder
    4, 0, 12, 34, 36,  // model_model_layers_0_input_layernorm_mul
    30, 2, 16, 39,  // model_model_rotary_emb_cos
    30, 2, 16, 40,  // model_model_rotary_emb_sin
    36, 19, 39, 40, 17, 30, 18, 41, 17, 18,  // model_model_layers_0_self_attn_q_k_v_proj
    41, 17, 30, 2, 37,  // model_model_layers_0_self_attn_attention
    37, 28,  // model_model_layers_0_self_attn
    28, 18, 31,  // model_model_layers_0_self_attn_attention_2
    31, 8, 34, 38,  // model_model_layers_0_self_attn_o_proj
    38, 13, 32,  // model_model_layers_0_post_attention_layernorm
    32, 20, 35,  // model_model_layers_0_mlp_gate_up_proj
    35, 11, 38, 29,  // model_model_layers_0_mlp_down_proj
    29, 14, 33,  // model_model_norm
    33, 15, 3,  // model_lm_head
};

const Table<Wait> kWaits = {
    {3, 0},  // model_model_rotary_emb_sin
    {4, 2}, {4, 3},  // model_model_layers_0_self_attn_q_k_v_proj
};

std::vector<int64_t> extents([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t length = symbol_values[0];
  return {
      2, length,  // tokens
      1,  // start
      2,  // padding
      2, 32,  // model_lm_head
      32, 8,  // model.model.embed_tokens.weight
      8, 8,  // model.model.layers.0.self_attn.q_proj.weight
      8, 8,  // model.model.layers.0.self_attn.k_proj.weight
      8, 8,  // model.model.layers.0.self_attn.v_proj.weight
      8, 8,  // model.model.layers.0.self_attn.o_proj.weight
      8, 8,  // model.model.layers.0.mlp.gate_proj.weight
      8, 8,  // model.model.layers.0.mlp.up_proj.weight
      8, 8,  // model.model.layers.0.mlp.down_proj.weight
      8,  // model.model.layers.0.input_layernorm.weight
      8,  // model.model.layers.0.post_attention_layernorm.weight
      8,  // model.model.norm.weight
      32, 8,  // model.lm_head.weight
      4,  // model.model.rotary_emb.inv_freq
      2, 1, 12, 8,  // keys_0
      2, 1, 12, 8,  // values_0
      768,  // model.model.layers.0.self_attn.q_proj.weight@2409581a39fff0b1
      512,  // model.model.layers.0.mlp.gate_proj.weight@710f0db5d88b0a7d
  };
}

std::vector<int64_t> storage_bytes([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t length = symbol_values[0];
  return {
      length * 16,  // tokens
      8,  // start
      16,  // padding
      256,  // model_lm_head
      1024,  // model.model.embed_tokens.weight
      256,  // model.model.layers.0.self_attn.q_proj.weight
      256,  // model.model.layers.0.self_attn.k_proj.weight
      256,  // model.model.layers.0.self_attn.v_proj.weight
      256,  // model.model.layers.0.self_attn.o_proj.weight
      256,  // model.model.layers.0.mlp.gate_proj.weight
      256,  // model.model.layers.0.mlp.up_proj.weight
      256,  // model.model.layers.0.mlp.down_proj.weight
      32,  // model.model.layers.0.input_layernorm.weight
      32,  // model.model.layers.0.post_attention_layernorm.weight
      32,  // model.model.norm.weight
      1024,  // model.lm_head.weight
      16,  // model.model.rotary_emb.inv_freq
      768,  // keys_0
      768,  // values_0
      768,  // model.model.layers.0.self_attn.q_proj.weight@2409581a39fff0b1
      512,  // model.model.layers.0.mlp.gate_proj.weight@710f0db5d88b0a7d
      length * 192 + 33554432,  // model_model_layers_0_self_attn_q_k_v_proj.workspace
      length * 96 + 33554432,  // model_model_layers_0_self_attn_attention.workspace
      33554432,  // model_model_layers_0_self_attn_attention_2.workspace
      33554432,  // model_model_layers_0_self_attn_o_proj.workspace
      length * 128 + 33554432,  // model_model_layers_0_mlp_gate_up_proj.workspace
      33554432,  // model_model_layers_0_mlp_down_proj.workspace
      33554432,  // model_lm_head.workspace
      length * 96,  // model_model_layers_0_self_attn_attention_18
      length * 64,  // model_model_layers_0_add_2
      length * 8,  // remainder
      length * 64,  // model_model_layers_0_self_attn_attention_19
      length * 64,  // model_model_layers_0_post_attention_layernorm_mul_3
      length * 64,  // model_model_norm_mul_3
      length * 64,  // model_model_embed_tokens
      length * 64,  // model_model_layers_0_mlp_mul
      length * 64,  // model_model_layers_0_input_layernorm_mul_3
      length * 96,  // model_model_layers_0_self_attn_attention_6
      length * 64,  // model_model_layers_0_add
      length * 64,  // model_model_rotary_emb_cos
      length * 64,  // model_model_rotary_emb_sin
      length * 64,  // model_model_layers_0_self_attn_add
  };
}

std::vector<int64_t> buffer_offsets([[maybe_unused]] const int64_t* symbol_values) {
  [[maybe_unused]] const int64_t length = symbol_values[0];
  return {
      0, 0, 0, 0,  // model_model_layers_0_self_attn_q_k_v_proj_weight
      0, 0, 0,  // model_model_layers_0_mlp_gate_up_proj_weight
      0, 0,  // remainder
      0, 0, 0, 0, 0,  // model_model_layers_0_input_layernorm_mul
      0, 0, 0, 0,  // model_model_rotary_emb_cos
      0, 0, 0, 0,  // model_model_rotary_emb_sin
      0, 0, 0, 0, 0, 0, 0, 0, 0, 0,  // model_model_layers_0_self_attn_q_k_v_proj
      0, 0, 0, 0, 0,  // model_model_layers_0_self_attn_attention
      0, 0,  // model_model_layers_0_self_attn
      0, 0, 0,  // model_model_layers_0_self_attn_attention_2
      0, 0, 0, 0,  // model_model_layers_0_self_attn_o_proj
      0, 0, 0,  // model_model_layers_0_post_attention_layernorm
      0, 0, 0,  // model_model_layers_0_mlp_gate_up_proj
      0, 0, 0, 0,  // model_model_layers_0_mlp_down_proj
      0, 0, 0,  // model_model_norm
      0, 0, 0,  // model_lm_head
  };
}

}  // namespace stitch::model
