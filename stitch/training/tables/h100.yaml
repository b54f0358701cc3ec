gpu: NVIDIA H100 80GB HBM3
arch: sm_90
kernels: fa90b9db7a61c549253657a4d3f290bf
programs:
  bert:
    program: |
      """A layer of BERT-large, in bfloat16 with random weights."""

      import torch
      from torch import Tensor
      from transformers import BertConfig, BertModel

      family = "bert"


      class Model(BertModel):
          def __init__(self, config: BertConfig) -> None:
              super().__init__(config)
              self.to(torch.bfloat16)


      def get_init_inputs() -> list[BertConfig]:
          sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
          return [BertConfig(num_hidden_layers=1, vocab_size=8, **sizes)]


      def get_inputs() -> dict[str, Tensor]:
          return {"inputs_embeds": torch.randn(8, 128, 1024, dtype=torch.bfloat16)}


      def get_dynamic_shapes() -> dict:
          return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
    rows:
    - step: embeddings_LayerNorm
      problem: 'loops along cols 1024 1024 bfloat16: gather, add, sum, div, sub, mul, rsqrt'
      floor_us: 1.41
      bound: latency
      plain: loops
      planned: loops 8 32 128
      us: {loops: 1214.93, loops 8 32 128: 8.88, loops 8 64 128: 7.92, loops 8 8 128: 13.86, loops 16 32 128: 8.56, loops 4 256: 7.36}
    - step: encoder_layer_0_attention_self_query_key_value
      problem: 'matmul 1024 3072 1024 bfloat16: add'
      floor_us: 8.37
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 14.99, cluster_split_k 128 256 4: 18.16, cluster_split_k 128 128 6: 19.65, cluster_split_k 128 128 6 none 2: 31.38, cluster_split_k 128 64 9: 20.72, cluster_split_k 64 128 9: 21.36, cluster_split_k 64 128 9 none 2: 41.12, cluster_split_k 64 64 13: 32.64, persistent 128 256 3: 18.4, persistent 128 256 4 none 3 16 2: 18.64, persistent 128 128 6: 17.84, persistent 128 64 8: 16.5, persistent 64 128 8: 17.62, persistent 64 64 13: 25.04}
    - step: encoder_layer_0_attention_self_attention
      problem: attention 8 16 128 64 128 bfloat16
      floor_us: 2.65
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 10.03, sm90_flash_attention: 7.92, sm80_flash_attention false 3: 10.64, sm90_flash_attention 128 64: 7.58, sm90_flash_attention 64: 8.24, sm90_flash_attention 64 64: 8.26, sm90_flash_attention 192: 8.53}
    - step: encoder_layer_0_attention_output_dense
      problem: 'matmul 1024 1024 1024 bfloat16: add'
      floor_us: 2.79
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 10.03, cluster_split_k 128 256 4: 16.93, cluster_split_k 128 128 6: 11.38, cluster_split_k 128 128 6 none 2: 12.94, cluster_split_k 128 64 9: 8.82, cluster_split_k 64 128 9: 8.78, cluster_split_k 64 128 9 none 2: 16.66, cluster_split_k 64 64 13: 12.86, persistent 128 256 3: 16.96, persistent 128 256 4 none 3 16 2: 17.55, persistent 128 128 6: 11.87, persistent 128 64 8: 9.5, persistent 64 128 8: 10.02, persistent 64 64 13: 12.26, split_k 128 128 6 none 2: 13.78}
    - step: encoder_layer_0_attention_output_LayerNorm
      problem: 'loops along cols 1024 1024 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 1.33
      bound: latency
      plain: loops
      planned: loops 8 32 128
      us: {loops: 744.02, loops 8 32 128: 5.49, loops 8 64 128: 5.57, loops 8 8 128: 7.39, loops 16 32 128: 5.87, loops 4 256: 5.26}
    - step: encoder_layer_0_intermediate_dense
      problem: 'matmul 1024 4096 1024 bfloat16: add, gelu'
      floor_us: 11.16
      bound: compute
      plain: cublaslt
      planned: persistent 128 128 6 b 11
      us: {cublaslt: 22.13, persistent 128 128 6 b 11: 20.1, cluster_split_k 128 256 4: 18.66, cluster_split_k 128 128 6: 21.98, cluster_split_k 128 128 6 none 2: 41.49, cluster_split_k 128 64 9: 28.54, cluster_split_k 64 128 9: 30.05, cluster_split_k 64 128 9 none 2: 53.54, cluster_split_k 64 64 13: 44.08, persistent 128 256 3: 19.98, persistent 128 256 4 none 3 16 2: 20.22, persistent 128 128 6: 20.11, persistent 128 64 8: 22.62, persistent 64 128 8: 22.74, persistent 64 64 13: 31.54, persistent 128 128 6 none 11: 19.26, persistent 128 64 8 none 11: 21.15, persistent 64 128 8 none 11: 21.25, persistent 64 64 13 none 11: 30.83}
    - step: encoder_layer_0_output_dense
      problem: 'matmul 1024 1024 4096 bfloat16: add'
      floor_us: 11.16
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 20.06, cluster_split_k 128 256 4: 44.14, cluster_split_k 128 128 6: 24.82, cluster_split_k 128 128 6 none 2: 23.3, cluster_split_k 128 64 9: 20.78, cluster_split_k 64 128 9: 19.89, cluster_split_k 64 128 9 none 2: 31.62, cluster_split_k 64 64 13: 30.38, persistent 128 256 3: 44.22, persistent 128 256 4 none 3 16 2: 45.3, persistent 128 128 6: 25.23, persistent 128 64 8: 20.45, persistent 64 128 8: 20.98, persistent 64 64 13: 31.07, split_k 128 128 6 none 2: 23.89}
    - step: encoder_layer_0_attention_self_query_key_value
      sizes: {batch_size: 2}
      problem: 'matmul 256 3072 1024 bfloat16: add'
      floor_us: 2.66
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 8.94, cluster_split_k 128 256 4: 16.08, cluster_split_k 128 128 6: 11.5, cluster_split_k 128 128 6 none 2: 12.93, cluster_split_k 128 64 9: 9.36, cluster_split_k 64 128 9: 8.93, cluster_split_k 64 128 9 none 2: 16.94, cluster_split_k 64 64 13: 11.87, persistent 128 256 3: 16.67, persistent 128 256 4 none 3 16 2: 17.3, persistent 128 128 6: 11.73, persistent 128 64 8: 9.23, persistent 64 128 8: 9.98, persistent 64 64 13: 10.94}
    - step: encoder_layer_0_attention_output_dense
      sizes: {batch_size: 2}
      problem: 'matmul 256 1024 1024 bfloat16: add'
      floor_us: 1.16
      bound: latency
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 7.86, cluster_split_k 128 256 4: 16.29, cluster_split_k 128 128 6: 11.01, cluster_split_k 128 128 6 none 2: 11.82, cluster_split_k 128 64 9: 8.1, cluster_split_k 64 128 9: 8.02, cluster_split_k 64 128 9 none 2: 9.84, cluster_split_k 64 64 13: 6.77, persistent 128 256 3: 16.66, persistent 128 256 4 none 3 16 2: 17.17, persistent 128 128 6: 11.39, persistent 128 64 8: 8.51, persistent 64 128 8: 8.69, persistent 64 64 13: 7.6}
    - step: encoder_layer_0_intermediate_dense
      sizes: {batch_size: 2}
      problem: 'matmul 256 4096 1024 bfloat16: add, gelu'
      floor_us: 3.49
      bound: memory
      plain: cublaslt
      planned: cluster_split_k 64 128 9
      us: {cublaslt: 11.42, cluster_split_k 64 128 9: 9.06, cluster_split_k 128 256 4: 17.66, cluster_split_k 128 128 6: 12.26, cluster_split_k 128 128 6 none 2: 13.1, cluster_split_k 128 64 9: 8.59, cluster_split_k 64 128 9 none 2: 17.7, cluster_split_k 64 64 13: 11.68, persistent 128 256 3: 18.4, persistent 128 256 4 none 3 16 2: 18.94, persistent 128 128 6: 12.38, persistent 128 64 8: 9.44, persistent 64 128 8: 9.89, persistent 64 64 13: 11.22, persistent 128 128 6 none 11: 12.3, persistent 128 64 8 none 11: 9.39, persistent 64 128 8 none 11: 9.49, persistent 64 64 13 none 11: 11.17}
    - step: encoder_layer_0_output_dense
      sizes: {batch_size: 2}
      problem: 'matmul 256 1024 4096 bfloat16: add'
      floor_us: 3.65
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 12.85, cluster_split_k 128 256 4: 43.42, cluster_split_k 128 128 6: 24.35, cluster_split_k 128 128 6 none 2: 18.5, cluster_split_k 128 64 9: 15.01, cluster_split_k 64 128 9: 14.78, cluster_split_k 64 128 9 none 2: 14.91, cluster_split_k 64 64 13: 13.41, persistent 128 256 3: 43.82, persistent 128 256 4 none 3 16 2: 44.27, persistent 128 128 6: 24.94, persistent 128 64 8: 15.87, persistent 64 128 8: 16.02, persistent 64 64 13: 14.1}
    - step: encoder_layer_0_attention_self_query_key_value
      sizes: {batch_size: 4}
      problem: 'matmul 512 3072 1024 bfloat16: add'
      floor_us: 4.18
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 10.61, cluster_split_k 128 256 4: 16.99, cluster_split_k 128 128 6: 11.84, cluster_split_k 128 128 6 none 2: 21.68, cluster_split_k 128 64 9: 14.13, cluster_split_k 64 128 9: 14.26, cluster_split_k 64 128 9 none 2: 24.59, cluster_split_k 64 64 13: 16.1, persistent 128 256 3: 17.44, persistent 128 256 4 none 3 16 2: 17.84, persistent 128 128 6: 12.19, persistent 128 64 8: 12.59, persistent 64 128 8: 12.85, persistent 64 64 13: 13.94}
    - step: encoder_layer_0_attention_self_attention
      sizes: {batch_size: 4}
      problem: attention 4 16 128 64 128 bfloat16
      floor_us: 1.33
      bound: latency
      plain: sm80_flash_attention
      planned: sm90_flash_attention 64
      us: {sm80_flash_attention: 8.1, sm90_flash_attention 64: 6.93, sm80_flash_attention false 3: 8.5, sm90_flash_attention 192: 8.14, sm90_flash_attention 64 64: 6.74, sm90_flash_attention: 7.71, sm90_flash_attention 128 64: 7.26}
    - step: encoder_layer_0_attention_output_dense
      sizes: {batch_size: 4}
      problem: 'matmul 512 1024 1024 bfloat16: add'
      floor_us: 1.66
      bound: latency
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 7.86, cluster_split_k 128 256 4: 16.99, cluster_split_k 128 128 6: 11.2, cluster_split_k 128 128 6 none 2: 12.13, cluster_split_k 128 64 9: 8.48, cluster_split_k 64 128 9: 8.11, cluster_split_k 64 128 9 none 2: 11.02, cluster_split_k 64 64 13: 7.36, persistent 128 256 3: 16.91, persistent 128 256 4 none 3 16 2: 17.33, persistent 128 128 6: 11.71, persistent 128 64 8: 8.98, persistent 64 128 8: 9.23, persistent 64 64 13: 8.11}
    - step: encoder_layer_0_intermediate_dense
      sizes: {batch_size: 4}
      problem: 'matmul 512 4096 1024 bfloat16: add, gelu'
      floor_us: 5.58
      bound: compute
      plain: cublaslt
      planned: cluster_split_k 128 128 6
      us: {cublaslt: 14.29, cluster_split_k 128 128 6: 12.54, cluster_split_k 128 256 4: 17.92, cluster_split_k 128 128 6 none 2: 23.18, cluster_split_k 128 64 9: 14.78, cluster_split_k 64 128 9: 15.89, cluster_split_k 64 128 9 none 2: 30.88, cluster_split_k 64 64 13: 21.42, persistent 128 256 3: 18.7, persistent 128 256 4 none 3 16 2: 19.15, persistent 128 128 6: 13.2, persistent 128 64 8: 14.05, persistent 64 128 8: 14.43, persistent 64 64 13: 16.88, persistent 128 128 6 none 11: 12.59, persistent 128 64 8 none 11: 13.14, persistent 64 128 8 none 11: 13.33, persistent 64 64 13 none 11: 16.8}
    - step: encoder_layer_0_output_dense
      sizes: {batch_size: 4}
      problem: 'matmul 512 1024 4096 bfloat16: add'
      floor_us: 5.58
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 14.1, cluster_split_k 128 256 4: 43.81, cluster_split_k 128 128 6: 24.32, cluster_split_k 128 128 6 none 2: 19.62, cluster_split_k 128 64 9: 15.7, cluster_split_k 64 128 9: 15.18, cluster_split_k 64 128 9 none 2: 19.06, cluster_split_k 64 64 13: 14.08, persistent 128 256 3: 44.19, persistent 128 256 4 none 3 16 2: 44.38, persistent 128 128 6: 24.99, persistent 128 64 8: 16.66, persistent 64 128 8: 16.43, persistent 64 64 13: 15.25}
    - step: embeddings_LayerNorm
      sizes: {batch_size: 16}
      problem: 'loops along cols 2048 1024 bfloat16: gather, add, sum, div, sub, mul, rsqrt'
      floor_us: 2.74
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 1205.71, loops 8 32 128: 10.0, loops 8 64 128: 9.46, loops 8 8 128: 14.08, loops 16 32 128: 11.31, loops 4 256: 9.25}
    - step: encoder_layer_0_attention_self_query_key_value
      sizes: {batch_size: 16}
      problem: 'matmul 2048 3072 1024 bfloat16: add'
      floor_us: 16.73
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 23.94, cluster_split_k 128 256 4: 31.79, cluster_split_k 128 128 6: 30.05, cluster_split_k 128 128 6 none 2: 55.7, cluster_split_k 128 64 9: 46.0, cluster_split_k 64 128 9: 40.02, cluster_split_k 64 128 9 none 2: 75.52, cluster_split_k 64 64 13: 62.16, persistent 128 256 3: 28.43, persistent 128 256 4 none 3 16 2: 29.47, persistent 128 128 6: 24.42, persistent 128 64 8: 39.17, persistent 64 128 8: 29.65, persistent 64 64 13: 45.01}
    - step: encoder_layer_0_attention_self_attention
      sizes: {batch_size: 16}
      problem: attention 16 16 128 64 128 bfloat16
      floor_us: 5.31
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 16.96, sm90_flash_attention: 10.43, sm80_flash_attention false 3: 17.87, sm90_flash_attention 128 64: 9.87, sm90_flash_attention 64: 11.17, sm90_flash_attention 64 64: 11.87, sm90_flash_attention 192: 11.26}
    - step: encoder_layer_0_attention_output_dense
      sizes: {batch_size: 16}
      problem: 'matmul 2048 1024 1024 bfloat16: add'
      floor_us: 5.58
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 13.14, cluster_split_k 128 256 4: 17.34, cluster_split_k 128 128 6: 12.42, cluster_split_k 128 128 6 none 2: 21.46, cluster_split_k 128 64 9: 17.31, cluster_split_k 64 128 9: 15.42, cluster_split_k 64 128 9 none 2: 28.9, cluster_split_k 64 64 13: 24.19, persistent 128 256 3: 17.74, persistent 128 256 4 none 3 16 2: 18.54, persistent 128 128 6: 12.99, persistent 128 64 8: 17.66, persistent 64 128 8: 14.56, persistent 64 64 13: 19.42}
    - step: encoder_layer_0_attention_output_LayerNorm
      sizes: {batch_size: 16}
      problem: 'loops along cols 2048 1024 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 2.66
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 741.34, loops 8 32 128: 6.22, loops 8 64 128: 6.13, loops 8 8 128: 8.06, loops 16 32 128: 7.63, loops 4 256: 6.98}
    - step: encoder_layer_0_intermediate_dense
      sizes: {batch_size: 16}
      problem: 'matmul 2048 4096 1024 bfloat16: add, gelu'
      floor_us: 22.31
      bound: compute
      plain: cublaslt
      planned: persistent 128 128 6 b 11
      us: {cublaslt: 38.13, persistent 128 128 6 b 11: 32.16, cluster_split_k 128 256 4: 34.18, cluster_split_k 128 128 6: 42.56, cluster_split_k 128 128 6 none 2: 74.61, cluster_split_k 128 64 9: 61.89, cluster_split_k 64 128 9: 54.86, cluster_split_k 64 128 9 none 2: 102.74, cluster_split_k 64 64 13: 81.79, persistent 128 256 3: 32.45, persistent 128 256 4 none 3 16 2: 33.65, persistent 128 128 6: 34.42, persistent 128 64 8: 50.96, persistent 64 128 8: 38.54, persistent 64 64 13: 60.1, persistent 128 128 6 none 11: 32.54, persistent 128 64 8 none 11: 49.78, persistent 64 128 8 none 11: 38.94, persistent 64 64 13 none 11: 55.58}
    - step: encoder_layer_0_output_dense
      sizes: {batch_size: 16}
      problem: 'matmul 2048 1024 4096 bfloat16: add'
      floor_us: 22.31
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 28.78, cluster_split_k 128 256 4: 46.24, cluster_split_k 128 128 6: 30.7, cluster_split_k 128 128 6 none 2: 42.72, cluster_split_k 128 64 9: 51.44, cluster_split_k 64 128 9: 40.88, cluster_split_k 64 128 9 none 2: 58.42, cluster_split_k 64 64 13: 61.25, persistent 128 256 3: 46.08, persistent 128 256 4 none 3 16 2: 46.8, persistent 128 128 6: 31.22, persistent 128 64 8: 50.24, persistent 64 128 8: 38.78, persistent 64 64 13: 59.94}
    - step: embeddings_LayerNorm
      sizes: {batch_size: 32}
      problem: 'loops along cols 4096 1024 bfloat16: gather, add, sum, div, sub, mul, rsqrt'
      floor_us: 5.4
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 1230.54, loops 8 32 128: 13.98, loops 8 64 128: 13.01, loops 8 8 128: 15.28, loops 16 32 128: 17.65, loops 4 256: 13.01}
    - step: encoder_layer_0_attention_self_query_key_value
      sizes: {batch_size: 32}
      problem: 'matmul 4096 3072 1024 bfloat16: add'
      floor_us: 33.47
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 41.17, cluster_split_k 128 256 4: 46.7, cluster_split_k 128 128 6: 56.32, cluster_split_k 128 128 6 none 2: 104.54, cluster_split_k 128 64 9: 86.46, cluster_split_k 64 128 9: 73.87, cluster_split_k 64 128 9 none 2: 147.54, cluster_split_k 64 64 13: 117.26, persistent 128 256 3: 40.26, persistent 128 256 4 none 3 16 2: 40.98, persistent 128 128 6: 42.48, persistent 128 64 8: 73.28, persistent 64 128 8: 55.78, persistent 64 64 13: 88.16}
    - step: encoder_layer_0_attention_self_attention
      sizes: {batch_size: 32}
      problem: attention 32 16 128 64 128 bfloat16
      floor_us: 10.62
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 29.2, sm90_flash_attention: 16.82, sm80_flash_attention false 3: 29.25, sm90_flash_attention 128 64: 16.85, sm90_flash_attention 64: 19.49, sm90_flash_attention 64 64: 20.16, sm90_flash_attention 192: 18.03}
    - step: encoder_layer_0_attention_output_dense
      sizes: {batch_size: 32}
      problem: 'matmul 4096 1024 1024 bfloat16: add'
      floor_us: 11.16
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 21.36, cluster_split_k 128 256 4: 21.49, cluster_split_k 128 128 6: 24.35, cluster_split_k 128 128 6 none 2: 41.62, cluster_split_k 128 64 9: 34.18, cluster_split_k 64 128 9: 29.98, cluster_split_k 64 128 9 none 2: 56.11, cluster_split_k 64 64 13: 46.58, persistent 128 256 3: 22.35, persistent 128 256 4 none 3 16 2: 23.22, persistent 128 128 6: 22.93, persistent 128 64 8: 31.04, persistent 64 128 8: 25.6, persistent 64 64 13: 34.21}
    - step: encoder_layer_0_attention_output_LayerNorm
      sizes: {batch_size: 32}
      problem: 'loops along cols 4096 1024 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 5.31
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 752.94, loops 8 32 128: 7.74, loops 8 64 128: 7.89, loops 8 8 128: 9.36, loops 16 32 128: 10.67, loops 4 256: 10.14}
    - step: encoder_layer_0_intermediate_dense
      sizes: {batch_size: 32}
      problem: 'matmul 4096 4096 1024 bfloat16: add, gelu'
      floor_us: 44.62
      bound: compute
      plain: cublaslt
      planned: persistent 128 128 6 b 11
      us: {cublaslt: 73.74, persistent 128 128 6 b 11: 57.33, cluster_split_k 128 256 4: 65.66, cluster_split_k 128 128 6: 80.02, cluster_split_k 128 128 6 none 2: 142.93, cluster_split_k 128 64 9: 117.89, cluster_split_k 64 128 9: 100.72, cluster_split_k 64 128 9 none 2: 199.68, cluster_split_k 64 64 13: 158.99, persistent 128 256 3: 58.05, persistent 128 256 4 none 3 16 2: 60.85, persistent 128 128 6: 63.14, persistent 128 64 8: 98.7, persistent 64 128 8: 76.45, persistent 64 64 13: 118.34, persistent 128 128 6 none 11: 56.85, persistent 128 64 8 none 11: 96.85, persistent 64 128 8 none 11: 74.83, persistent 64 64 13 none 11: 107.33}
    - step: encoder_layer_0_output_dense
      sizes: {batch_size: 32}
      problem: 'matmul 4096 1024 4096 bfloat16: add'
      floor_us: 44.62
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 50.9, cluster_split_k 128 256 4: 51.17, cluster_split_k 128 128 6: 65.52, cluster_split_k 128 128 6 none 2: 91.26, cluster_split_k 128 64 9: 105.94, cluster_split_k 64 128 9: 90.06, cluster_split_k 64 128 9 none 2: 121.97, cluster_split_k 64 64 13: 134.99, persistent 128 256 3: 53.44, persistent 128 256 4 none 3 16 2: 51.74, persistent 128 128 6: 59.71, persistent 128 64 8: 98.08, persistent 64 128 8: 74.86, persistent 64 64 13: 120.8}
  convnext:
    program: |
      """The stem and a block of each of the first two stages of ConvNeXt-T, in bfloat16 with random weights."""

      import torch
      from torch import Tensor
      from transformers import ConvNextConfig, ConvNextModel

      family = "convnext"


      class Model(ConvNextModel):
          def __init__(self, config: ConvNextConfig) -> None:
              super().__init__(config)
              self.to(torch.bfloat16)


      def get_init_inputs() -> list[ConvNextConfig]:
          sizes = {"hidden_sizes": [96, 192], "depths": [1, 1]}
          return [ConvNextConfig(num_stages=2, **sizes)]


      def get_inputs() -> dict[str, Tensor]:
          return {"pixel_values": torch.randn(8, 3, 224, 224, dtype=torch.bfloat16)}


      def get_dynamic_shapes() -> dict:
          return {"pixel_values": {0: torch.export.Dim("batch_size", min=2, max=32)}}
    rows:
    - step: embeddings_patch_embeddings
      problem: 'convolution 8 96 56 56 bfloat16: add'
      floor_us: 2.29
      bound: memory
      plain: direct 1 14 14 32 4
      planned: direct 1 14 14 48 8
      us: {direct 1 14 14 32 4: 14.37, direct 1 14 14 48 8: 12.38, direct 1 2 56 48 4: 13.09, direct 1 2 56 48 8: 12.85, direct 1 1 56 48 4: 13.94}
    - step: embeddings_layernorm
      problem: 'loops along cols 25088 96 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 3.05
      bound: memory
      plain: loops
      planned: loops 8 16 128
      us: {loops: 67.18, loops 8 16 128: 7.79, loops 8 32 128: 11.06, loops 8 4 128: 6.96, loops 16 8 128: 7.89, loops 4 8 128: 6.64}
    - step: encoder_stages_0_layers_0_dwconv_2
      problem: 'loops along rows 2408448 49 bfloat16: mul, sum'
      floor_us: 4.58
      bound: memory
      plain: loops
      planned: loops 4 1 256 4
      us: {loops: 60.91, loops 4 1 256 4: 24.91, loops 2 1 256 4: 21.5, loops 8: 26.91, loops 16: 48.38, loops 4: 31.44}
    - step: encoder_stages_0_layers_0_layernorm
      problem: 'loops along cols 25088 96 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 4.57
      bound: memory
      plain: loops
      planned: loops 8 16 128
      us: {loops: 76.72, loops 8 16 128: 7.25, loops 8 32 128: 10.62, loops 8 4 128: 7.76, loops 16 8 128: 7.98, loops 4 8 128: 7.57}
    - step: encoder_stages_0_layers_0_pwconv2
      problem: attention 1 1 25088 96 384 bfloat16
      floor_us: 4.8
      bound: compute
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 33.2, sm90_flash_attention: 25.57, sm80_flash_attention false 3: 40.4, sm90_flash_attention 128 64: 24.94, sm90_flash_attention 64: 27.46, sm90_flash_attention 64 64: 25.5}
    - step: encoder_stages_0_layers_0_add
      problem: 'loops along rows 2408448 1 bfloat16: add, mul'
      floor_us: 4.57
      bound: memory
      plain: loops
      planned: loops 8
      us: {loops: 14.3, loops 8: 5.71, loops 16: 8.02, loops 4: 6.02}
    - step: encoder_stages_1_downsampling_layer
      problem: 'convolution of 4 taps 6272 192 384 bfloat16: add'
      floor_us: 2.33
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 64 192 6 b
      us: {cluster_split_k 64 64 4: 9.98, cluster_split_k 64 192 6 b: 10.03, cluster_split_k 128 256 4: 11.92, cluster_split_k 128 128 6: 9.79, cluster_split_k 128 128 6 none 2: 18.18, cluster_split_k 128 64 9: 11.41, cluster_split_k 128 64 4: 9.42, cluster_split_k 64 128 9: 13.73, cluster_split_k 64 128 9 none 2: 20.14, cluster_split_k 64 128 4: 11.86, cluster_split_k 64 64 13: 13.06, cluster_split_k 64 64 7: 11.33, cluster_split_k 64 64 3: 10.16, persistent 128 256 3: 12.08, persistent 128 256 4 none 3 16 2: 12.8, persistent 128 128 6: 10.34, persistent 128 64 8: 10.78, persistent 64 128 8: 13.41, persistent 64 64 13: 11.1, persistent 128 128 6 none 11: 10.29, persistent 128 64 8 none 11: 10.99, persistent 64 128 8 none 11: 12.62, persistent 64 64 13 none 11: 10.72}
    - step: encoder_stages_1_layers_0_dwconv_2
      problem: 'loops along rows 1204224 49 bfloat16: mul, sum'
      floor_us: 2.29
      bound: memory
      plain: loops
      planned: loops 4 1 256 4
      us: {loops: 33.71, loops 4 1 256 4: 14.82, loops 2 1 256 4: 15.54, loops 8: 19.87, loops 16: 25.46, loops 4: 18.72, loops 4 1 256 7: 18.42}
    - step: encoder_stages_1_layers_0_layernorm
      problem: 'loops along cols 6272 192 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 2.29
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 164.21, loops 8 32 128: 5.54, loops 8 64 128: 7.94, loops 8 8 128: 6.29, loops 16 16 128: 5.62, loops 4 32 128: 6.18}
    - step: encoder_stages_1_layers_0_pwconv2
      problem: attention 1 1 6272 192 768 bfloat16
      floor_us: 4.8
      bound: compute
      plain: sm80_flash_attention
      planned: sm90_flash_attention 64 64
      us: {sm80_flash_attention: 45.2, sm90_flash_attention 64 64: 20.77, sm80_flash_attention false 3: 43.54, sm90_flash_attention 128 64: 26.21}
    - step: div
      problem: 'loops along cols 1536 784 bfloat16: add, mul, sum, div'
      floor_us: 2.29
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 275.44, loops 8 32 128: 18.67, loops 8 64 128: 26.11, loops 8 8 128: 10.69, loops 16 32 128: 17.6, loops 4 256: 20.62}
    - step: encoder_stages_0_layers_0_dwconv_2
      sizes: {batch_size: 2}
      problem: 'loops along rows 602112 49 bfloat16: mul, sum'
      floor_us: 1.15
      bound: latency
      plain: loops
      planned: loops 2 1 256 4
      us: {loops: 19.41, loops 2 1 256 4: 10.51, loops 4 1 256 2: 13.12, loops 8: 12.27, loops 8 2: 15.28, loops 16 4: 17.2, loops 4: 13.04, loops 4 1 256 7: 14.45, loops 2 1 256 7: 13.81}
    - step: encoder_stages_0_layers_0_layernorm
      sizes: {batch_size: 2}
      problem: 'loops along cols 6272 96 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 1.14
      bound: latency
      plain: loops
      planned: loops 8 16 128
      us: {loops: 75.39, loops 8 16 128: 4.99, loops 8 32 128: 5.74, loops 8 4 128: 5.97, loops 16 8 128: 4.8, loops 4 32 128: 5.34}
    - step: encoder_stages_0_layers_0_pwconv2
      sizes: {batch_size: 2}
      problem: attention 1 1 6272 96 384 bfloat16
      floor_us: 1.2
      bound: latency
      plain: sm80_flash_attention
      planned: sm90_flash_attention 64
      us: {sm80_flash_attention: 17.22, sm90_flash_attention 64: 12.32, sm80_flash_attention false 3: 16.37, sm90_flash_attention 64 64: 12.24, sm90_flash_attention: 14.19, sm90_flash_attention 128 64: 14.0}
    - step: encoder_stages_0_layers_0_add
      sizes: {batch_size: 2}
      problem: 'loops along rows 602112 1 bfloat16: add, mul'
      floor_us: 1.14
      bound: latency
      plain: loops
      planned: loops 8
      us: {loops: 5.68, loops 8: 3.86, loops 16: 4.43, loops 4: 3.63}
    - step: embeddings_patch_embeddings
      sizes: {batch_size: 4}
      problem: 'convolution 4 96 56 56 bfloat16: add'
      floor_us: 1.15
      bound: latency
      plain: direct 1 12 12 48 8
      planned: direct 1 2 56 48 8
      us: {direct 1 12 12 48 8: 9.78, direct 1 2 56 48 8: 9.01, direct 1 1 56 48 4: 9.78, direct 1 3 56 32 8: 9.76, direct 1 3 28 32 4: 10.27}
    - step: embeddings_layernorm
      sizes: {batch_size: 4}
      problem: 'loops along cols 12544 96 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 1.52
      bound: latency
      plain: loops
      planned: loops 8 16 128
      us: {loops: 53.04, loops 8 16 128: 5.57, loops 8 32 128: 7.49, loops 8 4 128: 5.7, loops 16 8 128: 5.97, loops 4 32 128: 7.04}
    - step: encoder_stages_0_layers_0_dwconv_2
      sizes: {batch_size: 4}
      problem: 'loops along rows 1204224 49 bfloat16: mul, sum'
      floor_us: 2.29
      bound: memory
      plain: loops
      planned: loops 4 1 256 4
      us: {loops: 32.0, loops 4 1 256 4: 16.21, loops 2 1 256 4: 13.71, loops 8: 16.67, loops 16: 26.1, loops 4: 18.02, loops 4 1 256 7: 17.62}
    - step: encoder_stages_0_layers_0_layernorm
      sizes: {batch_size: 4}
      problem: 'loops along cols 12544 96 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 2.29
      bound: memory
      plain: loops
      planned: loops 8 16 128
      us: {loops: 74.82, loops 8 16 128: 5.26, loops 8 32 128: 6.67, loops 8 4 128: 5.87, loops 16 8 128: 5.44, loops 4 32 128: 6.61}
    - step: encoder_stages_0_layers_0_pwconv2
      sizes: {batch_size: 4}
      problem: attention 1 1 12544 96 384 bfloat16
      floor_us: 2.4
      bound: compute
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 23.33, sm90_flash_attention: 14.88, sm80_flash_attention false 3: 22.64, sm90_flash_attention 128 64: 14.35, sm90_flash_attention 64: 18.94, sm90_flash_attention 64 64: 18.3}
    - step: encoder_stages_0_layers_0_add
      sizes: {batch_size: 4}
      problem: 'loops along rows 1204224 1 bfloat16: add, mul'
      floor_us: 2.29
      bound: memory
      plain: loops
      planned: loops 8
      us: {loops: 8.54, loops 8: 4.21, loops 16: 5.62, loops 4: 4.42}
    - step: encoder_stages_1_downsampling_layer
      sizes: {batch_size: 4}
      problem: 'convolution of 4 taps 3136 192 384 bfloat16: add'
      floor_us: 1.19
      bound: latency
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 128 64 9
      us: {cluster_split_k 64 64 4: 7.04, cluster_split_k 128 64 9: 7.09, cluster_split_k 128 256 4: 11.2, cluster_split_k 128 128 6: 8.32, cluster_split_k 128 128 6 none 2: 10.14, cluster_split_k 128 64 4: 6.9, cluster_split_k 64 128 9: 8.26, cluster_split_k 64 128 9 none 2: 13.31, cluster_split_k 64 128 4: 7.79, cluster_split_k 64 64 13: 9.06, cluster_split_k 64 64 7: 7.39, cluster_split_k 64 64 3: 7.42, persistent 128 256 3: 11.55, persistent 128 256 4 none 3 16 2: 11.92, persistent 128 128 6: 9.28, persistent 128 64 8: 7.38, persistent 64 128 8: 9.02, persistent 64 64 13: 8.3, persistent 128 128 6 none 11: 8.96, persistent 128 64 8 none 11: 7.52, persistent 64 128 8 none 11: 8.66, persistent 64 64 13 none 11: 8.37}
    - step: encoder_stages_1_layers_0_dwconv_2
      sizes: {batch_size: 4}
      problem: 'loops along rows 602112 49 bfloat16: mul, sum'
      floor_us: 1.15
      bound: latency
      plain: loops
      planned: loops 2 1 256 4
      us: {loops: 19.44, loops 2 1 256 4: 10.22, loops 4 1 256 2: 11.25, loops 8: 11.84, loops 8 2: 15.14, loops 16 4: 14.7, loops 4: 12.24, loops 4 1 256 7: 13.78, loops 2 1 256 7: 12.66}
    - step: encoder_stages_1_layers_0_layernorm
      sizes: {batch_size: 4}
      problem: 'loops along cols 3136 192 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 1.14
      bound: latency
      plain: loops
      planned: loops 8 32 128
      us: {loops: 160.7, loops 8 32 128: 4.4, loops 8 64 128: 5.57, loops 8 8 128: 5.23, loops 16 16 128: 4.75, loops 4 32 128: 4.7}
    - step: embeddings_patch_embeddings
      sizes: {batch_size: 16}
      problem: 'convolution 16 96 56 56 bfloat16: add'
      floor_us: 4.58
      bound: memory
      plain: direct 1 2 56 32 4
      planned: direct 1 14 14 48 8
      us: {direct 1 2 56 32 4: 21.89, direct 1 14 14 48 8: 19.23, direct 1 2 56 48 4: 20.03, direct 1 8 8 48 4: 18.58, direct 1 4 56 32 8: 22.51}
    - step: embeddings_layernorm
      sizes: {batch_size: 16}
      problem: 'loops along cols 50176 96 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 6.1
      bound: memory
      plain: loops
      planned: loops 8 4 128
      us: {loops: 114.74, loops 8 4 128: 9.86, loops 8 8 128: 9.2, loops 8 1 128: 22.27, loops 16 8 128: 10.85, loops 4 8 128: 8.7}
    - step: encoder_stages_0_layers_0_dwconv_2
      sizes: {batch_size: 16}
      problem: 'loops along rows 4816896 49 bfloat16: mul, sum'
      floor_us: 9.15
      bound: memory
      plain: loops
      planned: loops 4 1 256 4
      us: {loops: 113.07, loops 4 1 256 4: 39.62, loops 2 1 256 4: 37.81, loops 8: 47.73, loops 16: 70.18, loops 4: 55.07}
    - step: encoder_stages_0_layers_0_layernorm
      sizes: {batch_size: 16}
      problem: 'loops along cols 50176 96 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 9.15
      bound: memory
      plain: loops
      planned: loops 8 4 128
      us: {loops: 145.63, loops 8 4 128: 11.41, loops 8 8 128: 12.78, loops 8 1 128: 22.74, loops 16 8 128: 11.25, loops 4 8 128: 10.91}
    - step: encoder_stages_0_layers_0_pwconv2
      sizes: {batch_size: 16}
      problem: attention 1 1 50176 96 384 bfloat16
      floor_us: 9.61
      bound: compute
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 55.41, sm90_flash_attention: 35.26, sm80_flash_attention false 3: 60.38, sm90_flash_attention 128 64: 35.63, sm90_flash_attention 64: 47.46, sm90_flash_attention 64 64: 44.42}
    - step: encoder_stages_0_layers_0_add
      sizes: {batch_size: 16}
      problem: 'loops along rows 4816896 1 bfloat16: add, mul'
      floor_us: 9.15
      bound: memory
      plain: loops
      planned: loops 8
      us: {loops: 26.26, loops 8: 10.18, loops 16: 12.51, loops 4: 10.48}
    - step: encoder_stages_1_downsampling_layer
      sizes: {batch_size: 16}
      problem: 'convolution of 4 taps 12544 192 384 bfloat16: add'
      floor_us: 4.62
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 128 192 5
      us: {cluster_split_k 64 64 4: 16.46, cluster_split_k 128 192 5: 11.34, cluster_split_k 128 256 4: 13.2, cluster_split_k 128 128 6: 16.74, cluster_split_k 128 128 6 none 2: 26.82, cluster_split_k 128 64 9: 16.69, cluster_split_k 128 64 4: 15.46, cluster_split_k 64 128 9: 20.98, cluster_split_k 64 128 9 none 2: 35.82, cluster_split_k 64 128 4: 20.27, cluster_split_k 64 64 13: 21.18, cluster_split_k 64 64 7: 17.41, cluster_split_k 64 64 3: 15.87, persistent 128 256 3: 13.86, persistent 128 256 4 none 3 16 2: 14.0, persistent 128 128 6: 16.5, persistent 128 64 8: 15.5, persistent 64 128 8: 18.96, persistent 64 64 13: 17.06, persistent 128 128 6 none 11: 15.86, persistent 128 64 8 none 11: 15.31, persistent 64 128 8 none 11: 17.97, persistent 64 64 13 none 11: 16.54}
    - step: encoder_stages_1_layers_0_dwconv_2
      sizes: {batch_size: 16}
      problem: 'loops along rows 2408448 49 bfloat16: mul, sum'
      floor_us: 4.58
      bound: memory
      plain: loops
      planned: loops 4 1 256 4
      us: {loops: 60.86, loops 4 1 256 4: 20.7, loops 2 1 256 4: 25.81, loops 8: 33.5, loops 16: 47.02, loops 4: 32.19}
    - step: encoder_stages_1_layers_0_layernorm
      sizes: {batch_size: 16}
      problem: 'loops along cols 12544 192 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 4.57
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 161.66, loops 8 32 128: 7.28, loops 8 64 128: 11.55, loops 8 8 128: 7.82, loops 16 16 128: 8.82, loops 4 16 128: 7.82}
    - step: encoder_stages_1_layers_0_pwconv2
      sizes: {batch_size: 16}
      problem: attention 1 1 12544 192 768 bfloat16
      floor_us: 9.61
      bound: compute
      plain: sm80_flash_attention
      planned: sm90_flash_attention 128 64
      us: {sm80_flash_attention: 57.74, sm90_flash_attention 128 64: 27.07, sm80_flash_attention false 3: 59.62, sm90_flash_attention 64 64: 35.02}
    - step: div
      sizes: {batch_size: 16}
      problem: 'loops along cols 3072 784 bfloat16: add, mul, sum, div'
      floor_us: 4.58
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 271.01, loops 8 32 128: 32.77, loops 8 64 128: 50.27, loops 8 8 128: 16.72, loops 16 32 128: 30.66, loops 4 256: 37.94}
    - step: embeddings_patch_embeddings
      sizes: {batch_size: 32}
      problem: 'convolution 32 96 56 56 bfloat16: add'
      floor_us: 9.15
      bound: memory
      plain: direct 1 3 56 32 8
      planned: direct 1 4 56 48 8
      us: {direct 1 3 56 32 8: 38.83, direct 1 4 56 48 8: 31.87, direct 1 2 56 48 4: 31.5, direct 1 2 56 48 8: 28.77, direct 1 1 56 48 4: 29.82}
    - step: embeddings_layernorm
      sizes: {batch_size: 32}
      problem: 'loops along cols 100352 96 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 12.19
      bound: memory
      plain: loops
      planned: loops 8 4 128
      us: {loops: 227.68, loops 8 4 128: 13.98, loops 8 8 128: 14.7, loops 8 1 128: 42.74, loops 16 4 128: 17.07, loops 4 8 128: 13.23}
    - step: encoder_stages_0_layers_0_dwconv_2
      sizes: {batch_size: 32}
      problem: 'loops along rows 9633792 49 bfloat16: mul, sum'
      floor_us: 18.29
      bound: memory
      plain: loops
      planned: loops 4 1 256 4
      us: {loops: 220.06, loops 4 1 256 4: 73.22, loops 2 1 256 4: 71.65, loops 8: 90.08, loops 16: 133.01, loops 4: 105.78}
    - step: encoder_stages_0_layers_0_layernorm
      sizes: {batch_size: 32}
      problem: 'loops along cols 100352 96 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 18.29
      bound: memory
      plain: loops
      planned: loops 8 4 128
      us: {loops: 277.65, loops 8 4 128: 25.39, loops 8 8 128: 27.18, loops 8 1 128: 46.77, loops 16 4 128: 34.5, loops 4 8 128: 24.46}
    - step: encoder_stages_0_layers_0_pwconv2
      sizes: {batch_size: 32}
      problem: attention 1 1 100352 96 384 bfloat16
      floor_us: 19.22
      bound: compute
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 98.75, sm90_flash_attention: 63.49, sm80_flash_attention false 3: 107.39, sm90_flash_attention 128 64: 64.22, sm90_flash_attention 64: 87.04, sm90_flash_attention 64 64: 82.3}
    - step: encoder_stages_0_layers_0_add
      sizes: {batch_size: 32}
      problem: 'loops along rows 9633792 1 bfloat16: add, mul'
      floor_us: 18.29
      bound: memory
      plain: loops
      planned: loops 8
      us: {loops: 48.72, loops 8: 19.66, loops 16: 22.29, loops 4: 20.93}
    - step: encoder_stages_1_downsampling_layer
      sizes: {batch_size: 32}
      problem: 'convolution of 4 taps 25088 192 384 bfloat16: add'
      floor_us: 9.19
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: persistent 128 128 6 b 11
      us: {cluster_split_k 64 64 4: 27.89, persistent 128 128 6 b 11: 21.33, cluster_split_k 128 256 4: 23.1, cluster_split_k 128 128 6: 26.16, cluster_split_k 128 128 6 none 2: 49.97, cluster_split_k 128 64 9: 27.82, cluster_split_k 128 64 4: 23.1, cluster_split_k 64 128 9: 36.99, cluster_split_k 64 128 9 none 2: 67.23, cluster_split_k 64 128 4: 33.81, cluster_split_k 64 64 13: 35.81, cluster_split_k 64 64 7: 29.66, cluster_split_k 64 64 3: 26.88, persistent 128 256 3: 23.49, persistent 128 256 4 none 3 16 2: 23.52, persistent 128 128 6: 23.31, persistent 128 64 8: 23.39, persistent 64 128 8: 33.86, persistent 64 64 13: 27.49, persistent 128 128 6 none 11: 23.3, persistent 128 64 8 none 11: 22.72, persistent 64 128 8 none 11: 31.71, persistent 64 64 13 none 11: 26.27}
    - step: encoder_stages_1_layers_0_dwconv_2
      sizes: {batch_size: 32}
      problem: 'loops along rows 4816896 49 bfloat16: mul, sum'
      floor_us: 9.15
      bound: memory
      plain: loops
      planned: loops 4 1 256 4
      us: {loops: 114.93, loops 4 1 256 4: 33.78, loops 2 1 256 4: 40.64, loops 8: 53.44, loops 16: 69.6, loops 4: 59.68}
    - step: encoder_stages_1_layers_0_layernorm
      sizes: {batch_size: 32}
      problem: 'loops along cols 25088 192 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 9.15
      bound: memory
      plain: loops
      planned: loops 8 8 128
      us: {loops: 162.96, loops 8 8 128: 11.58, loops 8 16 128: 13.1, loops 8 2 128: 17.22, loops 16 16 128: 11.63, loops 4 16 128: 11.39}
    - step: encoder_stages_1_layers_0_pwconv2
      sizes: {batch_size: 32}
      problem: attention 1 1 25088 192 768 bfloat16
      floor_us: 19.22
      bound: compute
      plain: sm80_flash_attention
      planned: sm90_flash_attention 128 64
      us: {sm80_flash_attention: 107.68, sm90_flash_attention 128 64: 49.17, sm80_flash_attention false 3: 111.28, sm90_flash_attention 64 64: 48.69}
    - step: div
      sizes: {batch_size: 32}
      problem: 'loops along cols 6144 784 bfloat16: add, mul, sum, div'
      floor_us: 9.15
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 356.67, loops 8 32 128: 62.86, loops 8 64 128: 99.81, loops 8 8 128: 24.02, loops 16 32 128: 58.26, loops 4 256: 75.9}
  gpt2:
    program: |
      """A block of GPT-2, in bfloat16 with random weights."""

      import torch
      from torch import Tensor
      from transformers import GPT2Config, GPT2Model

      family = "gpt2"


      class Model(GPT2Model):
          def __init__(self, config: GPT2Config) -> None:
              super().__init__(config)
              self.to(torch.bfloat16)


      def get_init_inputs() -> list[GPT2Config]:
          sizes = {"n_embd": 768, "n_head": 12}
          return [GPT2Config(n_layer=1, vocab_size=8, bos_token_id=0, eos_token_id=0, use_cache=False, **sizes)]


      def get_inputs() -> dict[str, Tensor]:
          return {"inputs_embeds": torch.randn(8, 256, 768, dtype=torch.bfloat16)}


      def get_dynamic_shapes() -> dict:
          return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
    rows:
    - step: h_0_ln_1
      problem: 'loops along cols 2048 768 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 2.49
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 927.58, loops 8 32 128: 7.66, loops 8 64 128: 8.16, loops 8 8 128: 9.23, loops 16 32 128: 8.11, loops 4 256: 8.64}
    - step: h_0_attn_c_attn_matmul
      problem: 'matmul 2048 2304 768 bfloat16: add'
      floor_us: 9.41
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 17.22, cluster_split_k 128 256 4: 25.89, cluster_split_k 128 128 6: 24.32, cluster_split_k 128 128 6 none 2: 42.19, cluster_split_k 128 64 9: 31.14, cluster_split_k 128 64 4: 26.29, cluster_split_k 64 128 9: 28.5, cluster_split_k 64 128 9 none 2: 51.36, cluster_split_k 64 128 4: 23.6, cluster_split_k 64 64 13: 42.16, cluster_split_k 64 64 7: 30.45, cluster_split_k 64 64 4: 26.8, cluster_split_k 64 64 3: 27.38, persistent 128 256 3: 23.65, persistent 128 256 4 none 3 16 2: 24.86, persistent 128 128 6: 21.17, persistent 128 64 8: 25.94, persistent 64 128 8: 21.12, persistent 64 64 13: 27.5, persistent 128 128 6 none 11: 20.75, persistent 128 64 8 none 11: 26.08, persistent 64 128 8 none 11: 21.23, persistent 64 64 13 none 11: 26.46}
    - step: h_0_attn_attention
      problem: attention 8 12 256 64 256 bfloat16
      floor_us: 3.98
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 15.09, sm90_flash_attention: 11.47, sm80_flash_attention false 3: 15.34, sm90_flash_attention 192: 15.86, sm90_flash_attention 128 64: 11.73, sm90_flash_attention 64: 11.47, sm90_flash_attention 64 64: 11.18}
    - step: h_0_attn_c_proj_matmul
      problem: 'matmul 2048 768 768 bfloat16: add'
      floor_us: 3.86
      bound: memory
      plain: cublaslt
      planned: cluster_split_k 64 192 6
      us: {cublaslt: 12.67, cluster_split_k 64 192 6: 10.37, cluster_split_k 128 256 4: 15.52, cluster_split_k 128 128 6: 11.12, cluster_split_k 128 128 6 none 2: 19.58, cluster_split_k 128 64 9: 14.34, cluster_split_k 128 64 4: 11.41, cluster_split_k 64 128 9: 13.33, cluster_split_k 64 128 9 none 2: 21.18, cluster_split_k 64 128 4: 10.64, cluster_split_k 64 64 13: 16.86, cluster_split_k 64 64 7: 13.78, cluster_split_k 64 64 4: 11.06, cluster_split_k 64 64 3: 11.3, persistent 128 256 3: 15.92, persistent 128 256 4 none 3 16 2: 16.45, persistent 128 128 6: 11.74, persistent 128 64 8: 15.25, persistent 64 128 8: 13.62, persistent 64 64 13: 15.23, persistent 128 128 6 none 11: 11.63, persistent 128 64 8 none 11: 14.58, persistent 64 128 8 none 11: 12.82, persistent 64 64 13 none 11: 13.23}
    - step: h_0_ln_2
      problem: 'loops along cols 2048 768 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 1.99
      bound: latency
      plain: loops
      planned: loops 8 32 128
      us: {loops: 625.47, loops 8 32 128: 5.87, loops 8 64 128: 5.76, loops 8 8 128: 6.53, loops 16 32 128: 6.05, loops 4 256: 7.02}
    - step: h_0_mlp_c_fc_matmul
      problem: 'matmul 2048 3072 768 bfloat16: add, mul, tanh'
      floor_us: 12.55
      bound: compute
      plain: cublaslt
      planned: persistent 128 128 6 b 11
      us: {cublaslt: 28.7, persistent 128 128 6 b 11: 26.13, cluster_split_k 128 256 4: 33.73, cluster_split_k 128 128 6: 32.42, cluster_split_k 128 128 6 none 2: 56.93, cluster_split_k 128 64 9: 44.69, cluster_split_k 128 64 4: 35.89, cluster_split_k 64 128 9: 41.04, cluster_split_k 64 128 9 none 2: 72.56, cluster_split_k 64 128 4: 31.49, cluster_split_k 64 64 13: 58.94, cluster_split_k 64 64 7: 42.93, cluster_split_k 64 64 4: 38.85, cluster_split_k 64 64 3: 37.26, persistent 128 256 3: 33.62, persistent 128 256 4 none 3 16 2: 35.52, persistent 128 128 6: 29.79, persistent 128 64 8: 37.2, persistent 64 128 8: 33.74, persistent 64 64 13: 40.08, persistent 128 128 6 none 11: 26.43, persistent 128 64 8 none 11: 32.99, persistent 64 128 8 none 11: 27.86, persistent 64 64 13 none 11: 34.75}
    - step: h_0_mlp_c_proj_matmul
      problem: 'matmul 2048 768 3072 bfloat16: add'
      floor_us: 12.55
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 19.98, cluster_split_k 128 256 4: 35.94, cluster_split_k 128 128 6: 21.94, cluster_split_k 128 128 6 none 2: 31.98, cluster_split_k 128 64 9: 34.61, cluster_split_k 64 128 9: 28.42, cluster_split_k 64 128 9 none 2: 36.93, cluster_split_k 64 64 13: 37.17, persistent 128 256 3: 36.06, persistent 128 256 4 none 3 16 2: 36.98, persistent 128 128 6: 22.42, persistent 128 64 8: 36.3, persistent 64 128 8: 29.04, persistent 64 64 13: 34.46}
    - step: h_0_attn_c_attn_matmul
      sizes: {batch_size: 2}
      problem: 'matmul 512 2304 768 bfloat16: add'
      floor_us: 2.35
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 8.46, cluster_split_k 128 256 4: 13.97, cluster_split_k 128 128 6: 10.11, cluster_split_k 128 128 6 none 2: 18.3, cluster_split_k 128 64 9: 11.6, cluster_split_k 128 64 4: 9.97, cluster_split_k 64 128 9: 11.73, cluster_split_k 64 128 9 none 2: 19.49, cluster_split_k 64 128 4: 10.34, cluster_split_k 64 64 13: 13.54, cluster_split_k 64 64 7: 10.85, cluster_split_k 64 64 4: 9.52, cluster_split_k 64 64 3: 9.81, persistent 128 256 3: 14.32, persistent 128 256 4 none 3 16 2: 14.61, persistent 128 128 6: 10.86, persistent 128 64 8: 10.83, persistent 64 128 8: 10.9, persistent 64 64 13: 11.02, persistent 128 128 6 none 11: 10.74, persistent 128 64 8 none 11: 10.91, persistent 64 128 8 none 11: 10.82, persistent 64 64 13 none 11: 11.34}
    - step: h_0_mlp_c_fc_matmul
      sizes: {batch_size: 2}
      problem: 'matmul 512 3072 768 bfloat16: add, mul, tanh'
      floor_us: 3.14
      bound: compute
      plain: cublaslt
      planned: cluster_split_k 64 192 6
      us: {cublaslt: 12.51, cluster_split_k 64 192 6: 10.42, cluster_split_k 128 256 4: 17.31, cluster_split_k 128 128 6: 11.54, cluster_split_k 128 128 6 none 2: 21.09, cluster_split_k 128 64 9: 13.39, cluster_split_k 128 64 4: 11.5, cluster_split_k 64 128 9: 13.92, cluster_split_k 64 128 9 none 2: 21.86, cluster_split_k 64 128 4: 11.74, cluster_split_k 64 64 13: 15.6, cluster_split_k 64 64 7: 12.4, cluster_split_k 64 64 4: 10.32, cluster_split_k 64 64 3: 10.98, persistent 128 256 3: 18.11, persistent 128 256 4 none 3 16 2: 18.43, persistent 128 128 6: 12.5, persistent 128 64 8: 13.65, persistent 64 128 8: 14.48, persistent 64 64 13: 14.02, persistent 128 128 6 none 11: 12.03, persistent 128 64 8 none 11: 12.64, persistent 64 128 8 none 11: 12.69, persistent 64 64 13 none 11: 12.19}
    - step: h_0_mlp_c_proj_matmul
      sizes: {batch_size: 2}
      problem: 'matmul 512 768 3072 bfloat16: add'
      floor_us: 3.14
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 11.92, cluster_split_k 128 256 4: 34.34, cluster_split_k 128 128 6: 19.73, cluster_split_k 128 128 6 none 2: 15.84, cluster_split_k 128 64 9: 12.4, cluster_split_k 64 128 9: 12.58, cluster_split_k 64 128 9 none 2: 13.47, cluster_split_k 64 64 13: 11.25, persistent 128 256 3: 34.37, persistent 128 256 4 none 3 16 2: 34.91, persistent 128 128 6: 20.08, persistent 128 64 8: 13.22, persistent 64 128 8: 13.31, persistent 64 64 13: 12.05}
    - step: h_0_attn_c_attn_matmul
      sizes: {batch_size: 4}
      problem: 'matmul 1024 2304 768 bfloat16: add'
      floor_us: 4.71
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 11.89, cluster_split_k 128 256 4: 14.46, cluster_split_k 128 128 6: 16.51, cluster_split_k 128 128 6 none 2: 26.9, cluster_split_k 128 64 9: 16.62, cluster_split_k 128 64 4: 14.08, cluster_split_k 64 128 9: 17.34, cluster_split_k 64 128 9 none 2: 30.21, cluster_split_k 64 128 4: 14.54, cluster_split_k 64 64 13: 22.21, cluster_split_k 64 64 7: 17.42, cluster_split_k 64 64 4: 15.95, cluster_split_k 64 64 3: 16.45, persistent 128 256 3: 15.18, persistent 128 256 4 none 3 16 2: 16.1, persistent 128 128 6: 15.87, persistent 128 64 8: 14.91, persistent 64 128 8: 14.48, persistent 64 64 13: 17.04, persistent 128 128 6 none 11: 15.63, persistent 128 64 8 none 11: 14.58, persistent 64 128 8 none 11: 14.64, persistent 64 64 13 none 11: 16.82}
    - step: h_0_attn_attention
      sizes: {batch_size: 4}
      problem: attention 4 12 256 64 256 bfloat16
      floor_us: 1.99
      bound: latency
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 12.3, sm90_flash_attention: 8.94, sm80_flash_attention false 3: 12.08, sm90_flash_attention 192: 10.69, sm90_flash_attention 128 64: 8.56, sm90_flash_attention 64: 8.98, sm90_flash_attention 64 64: 8.14}
    - step: h_0_mlp_c_fc_matmul
      sizes: {batch_size: 4}
      problem: 'matmul 1024 3072 768 bfloat16: add, mul, tanh'
      floor_us: 6.28
      bound: compute
      plain: cublaslt
      planned: persistent 64 128 8 b 11
      us: {cublaslt: 18.45, persistent 64 128 8 b 11: 18.03, cluster_split_k 128 256 4: 17.89, cluster_split_k 128 128 6: 20.74, cluster_split_k 128 128 6 none 2: 31.87, cluster_split_k 128 64 9: 20.18, cluster_split_k 128 64 4: 17.82, cluster_split_k 64 128 9: 21.65, cluster_split_k 64 128 9 none 2: 38.35, cluster_split_k 64 128 4: 18.67, cluster_split_k 64 64 13: 30.43, cluster_split_k 64 64 7: 22.96, cluster_split_k 64 64 4: 20.37, cluster_split_k 64 64 3: 20.24, persistent 128 256 3: 19.82, persistent 128 256 4 none 3 16 2: 19.9, persistent 128 128 6: 21.3, persistent 128 64 8: 19.41, persistent 64 128 8: 19.79, persistent 64 64 13: 23.25, persistent 128 128 6 none 11: 18.4, persistent 128 64 8 none 11: 17.17, persistent 64 128 8 none 11: 17.57, persistent 64 64 13 none 11: 20.82}
    - step: h_0_mlp_c_proj_matmul
      sizes: {batch_size: 4}
      problem: 'matmul 1024 768 3072 bfloat16: add'
      floor_us: 6.28
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 15.31, cluster_split_k 128 256 4: 34.93, cluster_split_k 128 128 6: 20.16, cluster_split_k 128 128 6 none 2: 17.14, cluster_split_k 128 64 9: 16.3, cluster_split_k 64 128 9: 14.37, cluster_split_k 64 128 9 none 2: 22.75, cluster_split_k 64 64 13: 22.37, persistent 128 256 3: 34.91, persistent 128 256 4 none 3 16 2: 35.33, persistent 128 128 6: 20.5, persistent 128 64 8: 17.79, persistent 64 128 8: 14.72, persistent 64 64 13: 22.75}
    - step: h_0_ln_1
      sizes: {batch_size: 16}
      problem: 'loops along cols 4096 768 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 4.48
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 925.55, loops 8 32 128: 10.03, loops 8 64 128: 11.36, loops 8 8 128: 11.1, loops 16 32 128: 10.61, loops 4 256: 12.02}
    - step: h_0_attn_c_attn_matmul
      sizes: {batch_size: 16}
      problem: 'matmul 4096 2304 768 bfloat16: add'
      floor_us: 18.83
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 27.9, cluster_split_k 128 256 4: 37.5, cluster_split_k 128 128 6: 38.88, cluster_split_k 128 128 6 none 2: 74.93, cluster_split_k 128 64 9: 57.94, cluster_split_k 128 64 4: 47.34, cluster_split_k 64 128 9: 48.64, cluster_split_k 64 128 9 none 2: 97.9, cluster_split_k 64 128 4: 38.96, cluster_split_k 64 64 13: 76.29, cluster_split_k 64 64 7: 57.3, cluster_split_k 64 64 4: 51.76, cluster_split_k 64 64 3: 49.76, persistent 128 256 3: 32.75, persistent 128 256 4 none 3 16 2: 34.48, persistent 128 128 6: 31.68, persistent 128 64 8: 43.17, persistent 64 128 8: 35.22, persistent 64 64 13: 48.46, persistent 128 128 6 none 11: 29.9, persistent 128 64 8 none 11: 43.7, persistent 64 128 8 none 11: 34.94, persistent 64 64 13 none 11: 45.6}
    - step: h_0_attn_attention
      sizes: {batch_size: 16}
      problem: attention 16 12 256 64 256 bfloat16
      floor_us: 7.96
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 22.72, sm90_flash_attention: 15.31, sm80_flash_attention false 3: 23.38, sm90_flash_attention 192: 20.46, sm90_flash_attention 128 64: 16.7, sm90_flash_attention 64: 17.62, sm90_flash_attention 64 64: 17.79}
    - step: h_0_attn_c_proj_matmul
      sizes: {batch_size: 16}
      problem: 'matmul 4096 768 768 bfloat16: add'
      floor_us: 6.84
      bound: memory
      plain: cublaslt
      planned: cluster_split_k 128 192 5
      us: {cublaslt: 18.77, cluster_split_k 128 192 5: 16.99, cluster_split_k 128 256 4: 18.35, cluster_split_k 128 128 6: 20.46, cluster_split_k 128 128 6 none 2: 30.08, cluster_split_k 128 64 9: 23.92, cluster_split_k 128 64 4: 20.5, cluster_split_k 64 128 9: 21.26, cluster_split_k 64 128 9 none 2: 39.07, cluster_split_k 64 128 4: 18.8, cluster_split_k 64 64 13: 31.15, cluster_split_k 64 64 7: 22.59, cluster_split_k 64 64 4: 20.8, cluster_split_k 64 64 3: 21.95, persistent 128 256 3: 18.62, persistent 128 256 4 none 3 16 2: 19.47, persistent 128 128 6: 20.34, persistent 128 64 8: 22.85, persistent 64 128 8: 19.74, persistent 64 64 13: 24.72, persistent 128 128 6 none 11: 17.98, persistent 128 64 8 none 11: 21.02, persistent 64 128 8 none 11: 17.97, persistent 64 64 13 none 11: 21.9}
    - step: h_0_ln_2
      sizes: {batch_size: 16}
      problem: 'loops along cols 4096 768 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 3.98
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 632.34, loops 8 32 128: 6.99, loops 8 64 128: 7.63, loops 8 8 128: 7.71, loops 16 32 128: 8.42, loops 4 256: 10.78}
    - step: h_0_mlp_c_fc_matmul
      sizes: {batch_size: 16}
      problem: 'matmul 4096 3072 768 bfloat16: add, mul, tanh'
      floor_us: 25.1
      bound: compute
      plain: cublaslt
      planned: persistent 128 128 6 b 11
      us: {cublaslt: 51.46, persistent 128 128 6 b 11: 44.9, cluster_split_k 128 256 4: 50.14, cluster_split_k 128 128 6: 60.43, cluster_split_k 128 128 6 none 2: 106.93, cluster_split_k 128 64 9: 84.06, cluster_split_k 128 64 4: 69.26, cluster_split_k 64 128 9: 75.14, cluster_split_k 64 128 9 none 2: 138.88, cluster_split_k 64 128 4: 58.19, cluster_split_k 64 64 13: 107.17, cluster_split_k 64 64 7: 80.18, cluster_split_k 64 64 4: 73.14, cluster_split_k 64 64 3: 70.51, persistent 128 256 3: 49.04, persistent 128 256 4 none 3 16 2: 51.98, persistent 128 128 6: 53.9, persistent 128 64 8: 64.74, persistent 64 128 8: 59.94, persistent 64 64 13: 71.22, persistent 128 128 6 none 11: 45.18, persistent 128 64 8 none 11: 56.99, persistent 64 128 8 none 11: 48.66, persistent 64 64 13 none 11: 63.17}
    - step: h_0_mlp_c_proj_matmul
      sizes: {batch_size: 16}
      problem: 'matmul 4096 768 3072 bfloat16: add'
      floor_us: 25.1
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 33.52, cluster_split_k 128 256 4: 39.12, cluster_split_k 128 128 6: 44.91, cluster_split_k 128 128 6 none 2: 54.75, cluster_split_k 128 64 9: 61.89, cluster_split_k 64 128 9: 52.56, cluster_split_k 64 128 9 none 2: 74.4, cluster_split_k 64 64 13: 76.08, persistent 128 256 3: 41.87, persistent 128 256 4 none 3 16 2: 39.23, persistent 128 128 6: 46.14, persistent 128 64 8: 56.56, persistent 64 128 8: 46.11, persistent 64 64 13: 66.1}
    - step: h_0_ln_1
      sizes: {batch_size: 32}
      problem: 'loops along cols 8192 768 bfloat16: add, sum, div, sub, mul, rsqrt'
      floor_us: 8.46
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 929.98, loops 8 32 128: 14.26, loops 8 64 128: 17.06, loops 8 8 128: 17.46, loops 16 32 128: 16.43, loops 4 256: 19.33}
    - step: h_0_attn_c_attn_matmul
      sizes: {batch_size: 32}
      problem: 'matmul 8192 2304 768 bfloat16: add'
      floor_us: 37.65
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 49.87, cluster_split_k 128 256 4: 60.7, cluster_split_k 128 128 6: 66.53, cluster_split_k 128 128 6 none 2: 141.98, cluster_split_k 128 64 9: 107.74, cluster_split_k 128 64 4: 88.29, cluster_split_k 64 128 9: 86.46, cluster_split_k 64 128 9 none 2: 189.5, cluster_split_k 64 128 4: 69.54, cluster_split_k 64 64 13: 133.54, cluster_split_k 64 64 7: 110.86, cluster_split_k 64 64 4: 99.52, cluster_split_k 64 64 3: 96.19, persistent 128 256 3: 50.48, persistent 128 256 4 none 3 16 2: 52.19, persistent 128 128 6: 51.12, persistent 128 64 8: 83.22, persistent 64 128 8: 70.64, persistent 64 64 13: 102.1, persistent 128 128 6 none 11: 50.3, persistent 128 64 8 none 11: 83.04, persistent 64 128 8 none 11: 69.82, persistent 64 64 13 none 11: 88.93}
    - step: h_0_attn_attention
      sizes: {batch_size: 32}
      problem: attention 32 12 256 64 256 bfloat16
      floor_us: 15.93
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 44.94, sm90_flash_attention: 26.86, sm80_flash_attention false 3: 43.86, sm90_flash_attention 192: 37.2, sm90_flash_attention 128 64: 33.36, sm90_flash_attention 64: 35.06, sm90_flash_attention 64 64: 37.98}
    - step: h_0_attn_c_proj_matmul
      sizes: {batch_size: 32}
      problem: 'matmul 8192 768 768 bfloat16: add'
      floor_us: 12.82
      bound: memory
      plain: cublaslt
      planned: persistent 128 128 6 b 11
      us: {cublaslt: 32.38, persistent 128 128 6 b 11: 24.91, cluster_split_k 128 256 4: 31.42, cluster_split_k 128 128 6: 30.56, cluster_split_k 128 128 6 none 2: 55.04, cluster_split_k 128 64 9: 44.66, cluster_split_k 128 64 4: 34.75, cluster_split_k 64 128 9: 38.08, cluster_split_k 64 128 9 none 2: 72.8, cluster_split_k 64 128 4: 28.85, cluster_split_k 64 64 13: 53.26, cluster_split_k 64 64 7: 39.95, cluster_split_k 64 64 4: 37.52, cluster_split_k 64 64 3: 36.61, persistent 128 256 3: 31.7, persistent 128 256 4 none 3 16 2: 34.74, persistent 128 128 6: 29.82, persistent 128 64 8: 39.04, persistent 64 128 8: 34.77, persistent 64 64 13: 43.52, persistent 128 128 6 none 11: 25.07, persistent 128 64 8 none 11: 35.63, persistent 64 128 8 none 11: 29.92, persistent 64 64 13 none 11: 37.42}
    - step: h_0_ln_2
      sizes: {batch_size: 32}
      problem: 'loops along cols 8192 768 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 7.96
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 626.38, loops 8 32 128: 10.59, loops 8 64 128: 11.22, loops 8 8 128: 10.72, loops 16 32 128: 12.45, loops 4 256: 17.81}
    - step: h_0_mlp_c_fc_matmul
      sizes: {batch_size: 32}
      problem: 'matmul 8192 3072 768 bfloat16: add, mul, tanh'
      floor_us: 50.2
      bound: compute
      plain: cublaslt
      planned: persistent 128 128 6 b 11
      us: {cublaslt: 97.17, persistent 128 128 6 b 11: 82.34, cluster_split_k 128 256 4: 94.77, cluster_split_k 128 128 6: 111.94, cluster_split_k 128 128 6 none 2: 205.87, cluster_split_k 128 64 9: 154.06, cluster_split_k 128 64 4: 129.36, cluster_split_k 64 128 9: 138.91, cluster_split_k 64 128 9 none 2: 270.38, cluster_split_k 64 128 4: 107.97, cluster_split_k 64 64 13: 196.32, cluster_split_k 64 64 7: 151.89, cluster_split_k 64 64 4: 142.8, cluster_split_k 64 64 3: 139.1, persistent 128 256 3: 92.14, persistent 128 256 4 none 3 16 2: 99.1, persistent 128 128 6: 104.14, persistent 128 64 8: 119.36, persistent 64 128 8: 109.71, persistent 64 64 13: 132.56, persistent 128 128 6 none 11: 80.69, persistent 128 64 8 none 11: 109.22, persistent 64 128 8 none 11: 88.62, persistent 64 64 13 none 11: 116.61}
    - step: h_0_mlp_c_proj_matmul
      sizes: {batch_size: 32}
      problem: 'matmul 8192 768 3072 bfloat16: add'
      floor_us: 50.2
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 59.57, cluster_split_k 128 256 4: 76.06, cluster_split_k 128 128 6: 86.61, cluster_split_k 128 128 6 none 2: 137.18, cluster_split_k 128 64 9: 148.96, cluster_split_k 64 128 9: 127.6, cluster_split_k 64 128 9 none 2: 159.06, cluster_split_k 64 64 13: 227.65, persistent 128 256 3: 77.41, persistent 128 256 4 none 3 16 2: 71.57, persistent 128 128 6: 72.32, persistent 128 64 8: 110.88, persistent 64 128 8: 91.6, persistent 64 64 13: 134.27}
  llama:
    program: |
      """A block of Llama-3.2-1B, in bfloat16 with random weights."""

      import torch
      from torch import Tensor
      from transformers import LlamaConfig, LlamaModel

      family = "llama"


      class Model(LlamaModel):
          def __init__(self, config: LlamaConfig) -> None:
              super().__init__(config)
              self.to(torch.bfloat16)


      def get_init_inputs() -> list[LlamaConfig]:
          sizes = {
              "hidden_size": 2048,
              "intermediate_size": 8192,
              "num_attention_heads": 32,
              "num_key_value_heads": 8,
          }
          return [LlamaConfig(num_hidden_layers=1, vocab_size=8, use_cache=False, **sizes)]


      def get_inputs() -> dict[str, Tensor]:
          return {"inputs_embeds": torch.randn(8, 128, 2048, dtype=torch.bfloat16)}


      def get_dynamic_shapes() -> dict:
          return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
    rows:
    - step: layers_0_input_layernorm
      problem: 'loops along cols 1024 2048 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 2.66
      bound: memory
      plain: loops
      planned: loops 8 256
      us: {loops: 1349.81, loops 8 256: 7.15, loops 8 512 512: 8.26, loops 8 64 128: 7.44, loops 16 32 128: 8.59, loops 4 512 512: 7.68}
    - step: layers_0_self_attn_q_k_v_proj
      problem: 'matmul 1024 3072 2048 bfloat16: mul, neg, concat, add'
      floor_us: 16.73
      bound: compute
      plain: cublaslt
      planned: cluster_split_k 128 192 5
      us: {cublaslt: 28.72, cluster_split_k 128 192 5: 31.02, cluster_split_k 128 256 4: 33.34, cluster_split_k 128 128 6: 37.38, cluster_split_k 128 128 6 none 2: 45.68, cluster_split_k 128 64 9: 39.74, cluster_split_k 64 128 9: 37.84, cluster_split_k 64 128 9 none 2: 59.63, cluster_split_k 64 64 13: 54.24, persistent 128 256 3: 33.07, persistent 128 256 4 none 3 16 2: 32.83, persistent 128 128 6: 34.8, persistent 128 64 8: 33.82, persistent 64 128 8: 34.45, persistent 64 64 13: 48.83}
    - step: layers_0_self_attn_attention
      problem: attention 8 32 128 64 128 bfloat16
      floor_us: 3.32
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 17.94, sm90_flash_attention: 10.75, sm80_flash_attention false 3: 17.57, sm90_flash_attention 192: 11.15, sm90_flash_attention 128 64: 10.3, sm90_flash_attention 64: 12.06, sm90_flash_attention 64 64: 10.88}
    - step: layers_0_self_attn_o_proj
      problem: 'matmul 1024 2048 2048 bfloat16: add'
      floor_us: 11.16
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 18.5, cluster_split_k 128 256 4: 28.5, cluster_split_k 128 128 6: 18.48, cluster_split_k 128 128 6 none 2: 30.13, cluster_split_k 128 64 9: 24.88, cluster_split_k 64 128 9: 24.54, cluster_split_k 64 128 9 none 2: 39.79, cluster_split_k 64 64 13: 35.49, persistent 128 256 3: 27.9, persistent 128 256 4 none 3 16 2: 28.78, persistent 128 128 6: 18.62, persistent 128 64 8: 20.0, persistent 64 128 8: 21.94, persistent 64 64 13: 30.96}
    - step: layers_0_mlp_gate_up_proj
      problem: 'matmul 1024 16384 2048 bfloat16: silu, mul'
      floor_us: 89.25
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 115.09, persistent 128 256 4 b 3 16 2: 95.57, cluster_split_k 128 256 4: 105.1, cluster_split_k 128 128 6: 124.96, cluster_split_k 128 128 6 none 2: 197.3, cluster_split_k 128 64 9: 192.32, cluster_split_k 64 128 9: 173.7, cluster_split_k 64 128 9 none 2: 262.93, cluster_split_k 64 64 13: 245.25, persistent 128 256 3: 93.38, persistent 128 256 4 none 3 16 2: 92.46, persistent 128 128 6: 94.51, persistent 128 64 8: 177.25, persistent 64 128 8: 155.62, persistent 64 64 13: 241.71}
    - step: layers_0_mlp_down_proj
      problem: 'matmul 1024 2048 8192 bfloat16: add'
      floor_us: 44.62
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 49.79, cluster_split_k 128 256 4: 86.61, cluster_split_k 128 128 6: 49.47, cluster_split_k 128 128 6 none 2: 76.74, cluster_split_k 128 64 9: 82.26, cluster_split_k 64 128 9: 76.75, cluster_split_k 64 128 9 none 2: 106.85, cluster_split_k 64 64 13: 117.09, persistent 128 256 3: 83.74, persistent 128 256 4 none 3 16 2: 85.78, persistent 128 128 6: 50.27, persistent 128 64 8: 67.95, persistent 64 128 8: 71.49, persistent 64 64 13: 113.97}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 2}
      problem: 'matmul 256 3072 2048 bfloat16: mul, neg, concat, add'
      floor_us: 4.83
      bound: memory
      plain: cublaslt
      planned: cluster_split_k 64 128 9
      us: {cublaslt: 15.36, cluster_split_k 64 128 9: 13.86, cluster_split_k 128 256 4: 31.41, cluster_split_k 128 128 6: 20.4, cluster_split_k 128 128 6 none 2: 17.66, cluster_split_k 128 64 9: 13.87, cluster_split_k 64 128 9 none 2: 22.86, cluster_split_k 64 64 13: 18.37, persistent 128 256 3: 31.94, persistent 128 256 4 none 3 16 2: 31.74, persistent 128 128 6: 21.34, persistent 128 64 8: 15.33, persistent 64 128 8: 16.53, persistent 64 64 13: 17.7}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 2}
      problem: 'matmul 256 2048 2048 bfloat16: add'
      floor_us: 3.65
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 9.97, cluster_split_k 128 256 4: 26.37, cluster_split_k 128 128 6: 16.16, cluster_split_k 128 128 6 none 2: 14.96, cluster_split_k 128 64 9: 11.1, cluster_split_k 64 128 9: 10.99, cluster_split_k 64 128 9 none 2: 13.12, cluster_split_k 64 64 13: 10.34, persistent 128 256 3: 26.14, persistent 128 256 4 none 3 16 2: 27.09, persistent 128 128 6: 16.78, persistent 128 64 8: 11.82, persistent 64 128 8: 12.1, persistent 64 64 13: 10.75}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 2}
      problem: 'matmul 256 16384 2048 bfloat16: silu, mul'
      floor_us: 22.9
      bound: memory
      plain: cublaslt
      planned: cluster_split_k 128 256 4
      us: {cublaslt: 37.46, cluster_split_k 128 256 4: 34.5, cluster_split_k 128 128 6: 37.14, cluster_split_k 128 128 6 none 2: 57.18, cluster_split_k 128 64 9: 45.15, cluster_split_k 64 128 9: 47.94, cluster_split_k 64 128 9 none 2: 76.38, cluster_split_k 64 64 13: 59.3, persistent 128 256 3: 36.64, persistent 128 256 4 none 3 16 2: 35.06, persistent 128 128 6: 33.33, persistent 128 64 8: 36.18, persistent 64 128 8: 35.42, persistent 64 64 13: 44.94}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 2}
      problem: 'matmul 256 2048 8192 bfloat16: add'
      floor_us: 12.61
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 23.38, cluster_split_k 128 256 4: 83.23, cluster_split_k 128 128 6: 45.52, cluster_split_k 128 128 6 none 2: 29.84, cluster_split_k 128 64 9: 28.0, cluster_split_k 64 128 9: 26.94, cluster_split_k 64 128 9 none 2: 30.75, cluster_split_k 64 64 13: 24.72, persistent 128 256 3: 82.21, persistent 128 256 4 none 3 16 2: 83.55, persistent 128 128 6: 45.95, persistent 128 64 8: 29.62, persistent 64 128 8: 29.22, persistent 64 64 13: 26.88}
    - step: layers_0_input_layernorm
      sizes: {batch_size: 4}
      problem: 'loops along cols 512 2048 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 1.33
      bound: latency
      plain: loops
      planned: loops 8 256
      us: {loops: 1297.71, loops 8 256: 6.05, loops 8 512 512: 6.51, loops 8 64 128: 6.62, loops 16 32 128: 6.66, loops 4 512 512: 6.03}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 4}
      problem: 'matmul 512 3072 2048 bfloat16: mul, neg, concat, add'
      floor_us: 8.37
      bound: compute
      plain: cublaslt
      planned: cluster_split_k 64 192 6 b
      us: {cublaslt: 17.92, cluster_split_k 64 192 6 b: 23.1, cluster_split_k 128 256 4: 31.5, cluster_split_k 128 128 6: 20.53, cluster_split_k 128 128 6 none 2: 29.65, cluster_split_k 128 64 9: 22.0, cluster_split_k 64 128 9: 23.23, cluster_split_k 64 128 9 none 2: 32.77, cluster_split_k 64 64 13: 26.06, persistent 128 256 3: 32.62, persistent 128 256 4 none 3 16 2: 31.82, persistent 128 128 6: 21.58, persistent 128 64 8: 22.62, persistent 64 128 8: 22.8, persistent 64 64 13: 22.61}
    - step: layers_0_self_attn_attention
      sizes: {batch_size: 4}
      problem: attention 4 32 128 64 128 bfloat16
      floor_us: 1.66
      bound: latency
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 10.16, sm90_flash_attention: 7.81, sm80_flash_attention false 3: 10.22, sm90_flash_attention 192: 8.0, sm90_flash_attention 128 64: 7.36, sm90_flash_attention 64: 8.22, sm90_flash_attention 64 64: 7.89}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 4}
      problem: 'matmul 512 2048 2048 bfloat16: add'
      floor_us: 5.58
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 13.57, cluster_split_k 128 256 4: 26.9, cluster_split_k 128 128 6: 16.61, cluster_split_k 128 128 6 none 2: 16.51, cluster_split_k 128 64 9: 11.92, cluster_split_k 64 128 9: 11.84, cluster_split_k 64 128 9 none 2: 23.23, cluster_split_k 64 64 13: 17.86, persistent 128 256 3: 26.96, persistent 128 256 4 none 3 16 2: 27.63, persistent 128 128 6: 17.2, persistent 128 64 8: 12.62, persistent 64 128 8: 13.17, persistent 64 64 13: 16.05}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 4}
      problem: 'matmul 512 16384 2048 bfloat16: silu, mul'
      floor_us: 44.62
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 56.82, persistent 128 256 4 b 3 16 2: 50.13, cluster_split_k 128 256 4: 53.36, cluster_split_k 128 128 6: 61.09, cluster_split_k 128 128 6 none 2: 103.63, cluster_split_k 128 64 9: 88.53, cluster_split_k 64 128 9: 87.14, cluster_split_k 64 128 9 none 2: 138.5, cluster_split_k 64 64 13: 114.99, persistent 128 256 3: 50.96, persistent 128 256 4 none 3 16 2: 49.6, persistent 128 128 6: 49.74, persistent 128 64 8: 75.07, persistent 64 128 8: 61.98, persistent 64 64 13: 83.71}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 4}
      problem: 'matmul 512 2048 8192 bfloat16: add'
      floor_us: 22.31
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 34.3, cluster_split_k 128 256 4: 85.36, cluster_split_k 128 128 6: 47.15, cluster_split_k 128 128 6 none 2: 38.29, cluster_split_k 128 64 9: 29.54, cluster_split_k 64 128 9: 30.75, cluster_split_k 64 128 9 none 2: 58.43, cluster_split_k 64 64 13: 51.3, persistent 128 256 3: 82.32, persistent 128 256 4 none 3 16 2: 85.87, persistent 128 128 6: 48.06, persistent 128 64 8: 31.95, persistent 64 128 8: 32.03, persistent 64 64 13: 46.38}
    - step: layers_0_input_layernorm
      sizes: {batch_size: 16}
      problem: 'loops along cols 2048 2048 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 5.31
      bound: memory
      plain: loops
      planned: loops 8 256
      us: {loops: 1340.03, loops 8 256: 9.78, loops 8 512 512: 11.66, loops 8 64 128: 9.98, loops 16 32 128: 11.14, loops 4 512 512: 10.64}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 16}
      problem: 'matmul 2048 3072 2048 bfloat16: mul, neg, concat, add'
      floor_us: 33.47
      bound: compute
      plain: cublaslt
      planned: persistent 128 192 4 b
      us: {cublaslt: 48.98, persistent 128 192 4 b: 51.98, cluster_split_k 128 256 4: 60.94, cluster_split_k 128 128 6: 58.72, cluster_split_k 128 128 6 none 2: 84.53, cluster_split_k 128 64 9: 85.49, cluster_split_k 64 128 9: 71.18, cluster_split_k 64 128 9 none 2: 115.18, cluster_split_k 64 64 13: 107.79, persistent 128 256 3: 57.98, persistent 128 256 4 none 3 16 2: 61.54, persistent 128 128 6: 54.08, persistent 128 64 8: 78.83, persistent 64 128 8: 66.21, persistent 64 64 13: 96.5}
    - step: layers_0_self_attn_attention
      sizes: {batch_size: 16}
      problem: attention 16 32 128 64 128 bfloat16
      floor_us: 6.64
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 26.93, sm90_flash_attention: 15.57, sm80_flash_attention false 3: 25.97, sm90_flash_attention 192: 17.07, sm90_flash_attention 128 64: 15.54, sm90_flash_attention 64: 19.42, sm90_flash_attention 64 64: 17.66}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 16}
      problem: 'matmul 2048 2048 2048 bfloat16: add'
      floor_us: 22.31
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 30.61, cluster_split_k 128 256 4: 31.81, cluster_split_k 128 128 6: 37.17, cluster_split_k 128 128 6 none 2: 55.36, cluster_split_k 128 64 9: 56.45, cluster_split_k 64 128 9: 45.79, cluster_split_k 64 128 9 none 2: 75.07, cluster_split_k 64 64 13: 68.86, persistent 128 256 3: 31.62, persistent 128 256 4 none 3 16 2: 33.18, persistent 128 128 6: 32.0, persistent 128 64 8: 50.26, persistent 64 128 8: 39.47, persistent 64 64 13: 59.25}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 16}
      problem: 'matmul 2048 16384 2048 bfloat16: silu, mul'
      floor_us: 178.49
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 219.82, persistent 128 256 4 b 3 16 2: 176.53, cluster_split_k 128 256 4: 199.86, cluster_split_k 128 128 6: 253.6, cluster_split_k 128 128 6 none 2: 362.11, cluster_split_k 128 64 9: 387.02, cluster_split_k 64 128 9: 336.37, cluster_split_k 64 128 9 none 2: 514.85, cluster_split_k 64 64 13: 477.66, persistent 128 256 3: 177.46, persistent 128 256 4 none 3 16 2: 178.22, persistent 128 128 6: 226.35, persistent 128 64 8: 372.29, persistent 64 128 8: 332.37, persistent 64 64 13: 503.18}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 16}
      problem: 'matmul 2048 2048 8192 bfloat16: add'
      floor_us: 89.25
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 90.03, cluster_split_k 128 256 4: 90.69, cluster_split_k 128 128 6: 112.98, cluster_split_k 128 128 6 none 2: 145.07, cluster_split_k 128 64 9: 196.21, cluster_split_k 64 128 9: 161.5, cluster_split_k 64 128 9 none 2: 213.58, cluster_split_k 64 64 13: 238.61, persistent 128 256 3: 92.51, persistent 128 256 4 none 3 16 2: 92.21, persistent 128 128 6: 108.83, persistent 128 64 8: 185.87, persistent 64 128 8: 147.28, persistent 64 64 13: 232.5}
    - step: layers_0_input_layernorm
      sizes: {batch_size: 32}
      problem: 'loops along cols 4096 2048 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 10.62
      bound: memory
      plain: loops
      planned: loops 8 256
      us: {loops: 1337.2, loops 8 256: 16.48, loops 8 512 512: 20.7, loops 8 64 128: 15.89, loops 16 32 128: 17.73, loops 4 512 512: 18.74}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 32}
      problem: 'matmul 4096 3072 2048 bfloat16: mul, neg, concat, add'
      floor_us: 66.93
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 96.98, persistent 128 256 4 b 3 16 2: 98.38, cluster_split_k 128 256 4: 91.97, cluster_split_k 128 128 6: 112.18, cluster_split_k 128 128 6 none 2: 162.66, cluster_split_k 128 64 9: 168.0, cluster_split_k 64 128 9: 137.1, cluster_split_k 64 128 9 none 2: 229.26, cluster_split_k 64 64 13: 211.82, persistent 128 256 3: 90.24, persistent 128 256 4 none 3 16 2: 96.32, persistent 128 128 6: 108.0, persistent 128 64 8: 154.53, persistent 64 128 8: 136.14, persistent 64 64 13: 194.93}
    - step: layers_0_self_attn_attention
      sizes: {batch_size: 32}
      problem: attention 32 32 128 64 128 bfloat16
      floor_us: 13.27
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 45.55, sm90_flash_attention: 27.1, sm80_flash_attention false 3: 46.38, sm90_flash_attention 192: 29.47, sm90_flash_attention 128 64: 26.86, sm90_flash_attention 64: 36.32, sm90_flash_attention 64 64: 30.94}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 32}
      problem: 'matmul 4096 2048 2048 bfloat16: add'
      floor_us: 44.62
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 53.25, cluster_split_k 128 256 4: 59.14, cluster_split_k 128 128 6: 71.04, cluster_split_k 128 128 6 none 2: 105.38, cluster_split_k 128 64 9: 108.64, cluster_split_k 64 128 9: 88.62, cluster_split_k 64 128 9 none 2: 144.83, cluster_split_k 64 64 13: 137.7, persistent 128 256 3: 53.46, persistent 128 256 4 none 3 16 2: 54.64, persistent 128 128 6: 57.92, persistent 128 64 8: 97.34, persistent 64 128 8: 76.77, persistent 64 64 13: 115.34}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 32}
      problem: 'matmul 4096 16384 2048 bfloat16: silu, mul'
      floor_us: 356.98
      bound: compute
      plain: cublaslt
      planned: persistent 128 192 4 b
      us: {cublaslt: 430.48, persistent 128 192 4 b: 353.42, cluster_split_k 128 256 4: 392.51, cluster_split_k 128 128 6: 499.57, cluster_split_k 128 128 6 none 2: 709.46, cluster_split_k 128 64 9: 760.51, cluster_split_k 64 128 9: 669.55, cluster_split_k 64 128 9 none 2: 1025.84, cluster_split_k 64 64 13: 952.13, persistent 128 256 3: 350.8, persistent 128 256 4 none 3 16 2: 350.94, persistent 128 128 6: 457.44, persistent 128 64 8: 768.67, persistent 64 128 8: 701.71, persistent 64 64 13: 1021.95}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 32}
      problem: 'matmul 4096 2048 8192 bfloat16: add'
      floor_us: 178.49
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 174.42, cluster_split_k 128 256 4: 181.3, cluster_split_k 128 128 6: 233.39, cluster_split_k 128 128 6 none 2: 311.86, cluster_split_k 128 64 9: 404.46, cluster_split_k 64 128 9: 339.1, cluster_split_k 64 128 9 none 2: 446.14, cluster_split_k 64 64 13: 512.66, persistent 128 256 3: 179.14, persistent 128 256 4 none 3 16 2: 179.84, persistent 128 128 6: 219.74, persistent 128 64 8: 371.12, persistent 64 128 8: 307.49, persistent 64 64 13: 475.34}
  qwen2:
    program: |
      """A block of Qwen2.5-1.5B, in bfloat16 with random weights."""

      import torch
      from torch import Tensor
      from transformers import Qwen2Config, Qwen2Model

      family = "qwen2"


      class Model(Qwen2Model):
          def __init__(self, config: Qwen2Config) -> None:
              super().__init__(config)
              self.to(torch.bfloat16)


      def get_init_inputs() -> list[Qwen2Config]:
          sizes = {
              "hidden_size": 1536,
              "intermediate_size": 8960,
              "num_attention_heads": 12,
              "num_key_value_heads": 2,
          }
          return [Qwen2Config(num_hidden_layers=1, vocab_size=8, use_cache=False, **sizes)]


      def get_inputs() -> dict[str, Tensor]:
          return {"inputs_embeds": torch.randn(8, 256, 1536, dtype=torch.bfloat16)}


      def get_dynamic_shapes() -> dict:
          return {"inputs_embeds": {0: torch.export.Dim("batch_size", min=2, max=32)}}
    rows:
    - step: layers_0_input_layernorm
      problem: 'loops along cols 2048 1536 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 3.98
      bound: memory
      plain: loops
      planned: loops 8 256
      us: {loops: 1137.17, loops 8 256: 8.82, loops 8 512 512: 11.36, loops 8 64 128: 8.67, loops 16 32 128: 10.34, loops 4 512 512: 10.35}
    - step: layers_0_self_attn_q_k_v_proj
      problem: 'matmul 2048 2048 1536 bfloat16: add, mul, neg, concat'
      floor_us: 16.73
      bound: compute
      plain: cublaslt
      planned: cluster_split_k 128 256 4
      us: {cublaslt: 31.58, cluster_split_k 128 256 4: 29.39, cluster_split_k 128 128 6: 35.26, cluster_split_k 128 128 6 none 2: 52.0, cluster_split_k 64 128 9: 43.71, cluster_split_k 64 128 9 none 2: 70.88, persistent 128 256 3: 32.85, persistent 128 256 4 none 3 16 2: 32.56, persistent 128 128 6: 35.81, persistent 64 128 8: 44.42}
    - step: layers_0_self_attn_attention
      problem: attention 8 12 256 128 256 bfloat16
      floor_us: 4.65
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 25.34, sm90_flash_attention: 13.71, sm80_flash_attention false 3: 28.38, sm90_flash_attention 128 64: 14.59, sm90_flash_attention 64: 14.42, sm90_flash_attention 64 64: 13.5}
    - step: layers_0_self_attn_o_proj
      problem: 'matmul 2048 1536 1536 bfloat16: add'
      floor_us: 12.55
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 19.66, cluster_split_k 128 256 4: 24.06, cluster_split_k 128 128 6: 26.82, cluster_split_k 128 128 6 none 2: 36.67, cluster_split_k 128 64 9: 33.82, cluster_split_k 64 128 9: 29.39, cluster_split_k 64 128 9 none 2: 49.38, cluster_split_k 64 64 13: 43.87, persistent 128 256 3: 23.79, persistent 128 256 4 none 3 16 2: 24.74, persistent 128 128 6: 25.06, persistent 128 64 8: 30.74, persistent 64 128 8: 24.67, persistent 64 64 13: 34.38}
    - step: layers_0_mlp_gate_up_proj
      problem: 'matmul 2048 17920 1536 bfloat16: silu, mul'
      floor_us: 146.42
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 195.1, persistent 128 256 4 b 3 16 2: 151.73, cluster_split_k 128 256 4: 175.78, cluster_split_k 128 128 6: 215.22, cluster_split_k 128 128 6 none 2: 342.29, cluster_split_k 128 64 9: 321.63, cluster_split_k 64 128 9: 274.91, cluster_split_k 64 128 9 none 2: 473.9, cluster_split_k 64 64 13: 401.81, persistent 128 256 3: 150.99, persistent 128 256 4 none 3 16 2: 151.57, persistent 128 128 6: 180.35, persistent 128 64 8: 302.69, persistent 64 128 8: 258.29, persistent 64 64 13: 382.85}
    - step: layers_0_mlp_down_proj
      problem: 'matmul 2048 1536 8960 bfloat16: add'
      floor_us: 73.21
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 75.31, cluster_split_k 128 256 4: 93.46, cluster_split_k 128 128 6: 115.25, cluster_split_k 128 128 6 none 2: 119.71, cluster_split_k 128 64 9: 161.46, cluster_split_k 64 128 9: 130.88, cluster_split_k 64 128 9 none 2: 175.15, cluster_split_k 64 64 13: 196.26, persistent 128 256 3: 93.12, persistent 128 256 4 none 3 16 2: 93.02, persistent 128 128 6: 118.4, persistent 128 64 8: 154.53, persistent 64 128 8: 120.82, persistent 64 64 13: 190.88}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 2}
      problem: 'matmul 512 2048 1536 bfloat16: add, mul, neg, concat'
      floor_us: 4.18
      bound: compute
      plain: cublaslt
      planned: cluster_split_k 64 128 9
      us: {cublaslt: 15.58, cluster_split_k 64 128 9: 13.1, cluster_split_k 128 256 4: 27.63, cluster_split_k 128 128 6: 18.21, cluster_split_k 128 128 6 none 2: 16.54, cluster_split_k 64 128 9 none 2: 21.87, persistent 128 256 3: 30.77, persistent 128 256 4 none 3 16 2: 30.29, persistent 128 128 6: 21.41, persistent 64 128 8: 18.78}
    - step: layers_0_self_attn_attention
      sizes: {batch_size: 2}
      problem: attention 2 12 256 128 256 bfloat16
      floor_us: 1.16
      bound: latency
      plain: sm80_flash_attention
      planned: sm90_flash_attention 64
      us: {sm80_flash_attention: 13.98, sm90_flash_attention 64: 8.38, sm80_flash_attention false 3: 13.95, sm90_flash_attention 64 64: 8.21, sm90_flash_attention: 10.22, sm90_flash_attention 128 64: 10.03}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 2}
      problem: 'matmul 512 1536 1536 bfloat16: add'
      floor_us: 3.14
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 10.53, cluster_split_k 128 256 4: 21.6, cluster_split_k 128 128 6: 13.58, cluster_split_k 128 128 6 none 2: 13.68, cluster_split_k 128 64 9: 9.73, cluster_split_k 64 128 9: 9.76, cluster_split_k 64 128 9 none 2: 18.32, cluster_split_k 64 64 13: 13.31, persistent 128 256 3: 21.57, persistent 128 256 4 none 3 16 2: 22.29, persistent 128 128 6: 14.29, persistent 128 64 8: 10.29, persistent 64 128 8: 10.85, persistent 64 64 13: 12.88}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 2}
      problem: 'matmul 512 17920 1536 bfloat16: silu, mul'
      floor_us: 36.6
      bound: compute
      plain: cublaslt
      planned: persistent 128 192 4 b
      us: {cublaslt: 52.43, persistent 128 192 4 b: 43.92, cluster_split_k 128 256 4: 60.38, cluster_split_k 128 128 6: 57.3, cluster_split_k 128 128 6 none 2: 98.22, cluster_split_k 128 64 9: 74.06, cluster_split_k 64 128 9: 73.9, cluster_split_k 64 128 9 none 2: 129.3, cluster_split_k 64 64 13: 101.6, persistent 128 256 3: 54.5, persistent 128 256 4 none 3 16 2: 54.02, persistent 128 128 6: 46.85, persistent 128 64 8: 57.73, persistent 64 128 8: 47.15, persistent 64 64 13: 68.83}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 2}
      problem: 'matmul 512 1536 8960 bfloat16: add'
      floor_us: 18.3
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 33.68, cluster_split_k 128 256 4: 90.29, cluster_split_k 128 128 6: 48.42, cluster_split_k 128 128 6 none 2: 33.82, cluster_split_k 128 64 9: 29.58, cluster_split_k 64 128 9: 30.06, cluster_split_k 64 128 9 none 2: 55.66, cluster_split_k 64 64 13: 47.95, persistent 128 256 3: 89.04, persistent 128 256 4 none 3 16 2: 91.07, persistent 128 128 6: 49.94, persistent 128 64 8: 32.72, persistent 64 128 8: 32.8, persistent 64 64 13: 51.15}
    - step: layers_0_input_layernorm
      sizes: {batch_size: 4}
      problem: 'loops along cols 1024 1536 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 1.99
      bound: latency
      plain: loops
      planned: loops 8 256
      us: {loops: 1124.85, loops 8 256: 6.64, loops 8 512 512: 8.24, loops 8 64 128: 6.85, loops 16 32 128: 7.73, loops 4 512 512: 7.7}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 4}
      problem: 'matmul 1024 2048 1536 bfloat16: add, mul, neg, concat'
      floor_us: 8.37
      bound: compute
      plain: cublaslt
      planned: cluster_split_k 128 128 6
      us: {cublaslt: 19.38, cluster_split_k 128 128 6: 18.94, cluster_split_k 128 256 4: 27.9, cluster_split_k 128 128 6 none 2: 28.7, cluster_split_k 64 128 9: 24.27, cluster_split_k 64 128 9 none 2: 36.75, persistent 128 256 3: 31.54, persistent 128 256 4 none 3 16 2: 30.91, persistent 128 128 6: 22.02, persistent 64 128 8: 25.98}
    - step: layers_0_self_attn_attention
      sizes: {batch_size: 4}
      problem: attention 4 12 256 128 256 bfloat16
      floor_us: 2.32
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 17.5, sm90_flash_attention: 10.7, sm80_flash_attention false 3: 17.82, sm90_flash_attention 128 64: 10.5, sm90_flash_attention 64: 10.74, sm90_flash_attention 64 64: 9.63}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 4}
      problem: 'matmul 1024 1536 1536 bfloat16: add'
      floor_us: 6.28
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 12.93, cluster_split_k 128 256 4: 22.1, cluster_split_k 128 128 6: 14.4, cluster_split_k 128 128 6 none 2: 23.68, cluster_split_k 128 64 9: 17.33, cluster_split_k 64 128 9: 17.87, cluster_split_k 64 128 9 none 2: 25.97, cluster_split_k 64 64 13: 22.27, persistent 128 256 3: 22.05, persistent 128 256 4 none 3 16 2: 23.07, persistent 128 128 6: 15.01, persistent 128 64 8: 16.54, persistent 64 128 8: 17.41, persistent 64 64 13: 19.86}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 4}
      problem: 'matmul 1024 17920 1536 bfloat16: silu, mul'
      floor_us: 73.21
      bound: compute
      plain: cublaslt
      planned: persistent 128 192 4 b
      us: {cublaslt: 102.16, persistent 128 192 4 b: 81.14, cluster_split_k 128 256 4: 98.62, cluster_split_k 128 128 6: 108.58, cluster_split_k 128 128 6 none 2: 178.14, cluster_split_k 128 64 9: 161.49, cluster_split_k 64 128 9: 143.2, cluster_split_k 64 128 9 none 2: 243.73, cluster_split_k 64 64 13: 209.66, persistent 128 256 3: 86.66, persistent 128 256 4 none 3 16 2: 86.85, persistent 128 128 6: 82.43, persistent 128 64 8: 147.06, persistent 64 128 8: 123.33, persistent 64 64 13: 184.48}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 4}
      problem: 'matmul 1024 1536 8960 bfloat16: add'
      floor_us: 36.6
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 41.84, cluster_split_k 128 256 4: 89.73, cluster_split_k 128 128 6: 48.96, cluster_split_k 128 128 6 none 2: 75.86, cluster_split_k 128 64 9: 85.87, cluster_split_k 64 128 9: 75.62, cluster_split_k 64 128 9 none 2: 87.33, cluster_split_k 64 64 13: 96.58, persistent 128 256 3: 89.82, persistent 128 256 4 none 3 16 2: 90.66, persistent 128 128 6: 50.32, persistent 128 64 8: 83.02, persistent 64 128 8: 76.11, persistent 64 64 13: 94.88}
    - step: layers_0_input_layernorm
      sizes: {batch_size: 16}
      problem: 'loops along cols 4096 1536 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 7.96
      bound: memory
      plain: loops
      planned: loops 8 256
      us: {loops: 1150.54, loops 8 256: 13.68, loops 8 512 512: 19.33, loops 8 64 128: 12.05, loops 16 32 128: 16.42, loops 4 512 512: 17.87}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 16}
      problem: 'matmul 4096 2048 1536 bfloat16: add, mul, neg, concat'
      floor_us: 33.47
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 55.49, persistent 128 256 4 b 3 16 2: 60.34, cluster_split_k 128 256 4: 55.02, cluster_split_k 128 128 6: 67.34, cluster_split_k 128 128 6 none 2: 100.64, cluster_split_k 64 128 9: 82.37, cluster_split_k 64 128 9 none 2: 138.66, persistent 128 256 3: 59.14, persistent 128 256 4 none 3 16 2: 61.82, persistent 128 128 6: 69.28, persistent 64 128 8: 88.88}
    - step: layers_0_self_attn_attention
      sizes: {batch_size: 16}
      problem: attention 16 12 256 128 256 bfloat16
      floor_us: 9.29
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 40.94, sm90_flash_attention: 18.8, sm80_flash_attention false 3: 42.98, sm90_flash_attention 128 64: 22.37, sm90_flash_attention 64: 23.3, sm90_flash_attention 64 64: 23.28}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 16}
      problem: 'matmul 4096 1536 1536 bfloat16: add'
      floor_us: 25.1
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 34.4, cluster_split_k 128 256 4: 47.1, cluster_split_k 128 128 6: 44.67, cluster_split_k 128 128 6 none 2: 69.58, cluster_split_k 128 64 9: 65.73, cluster_split_k 64 128 9: 55.15, cluster_split_k 64 128 9 none 2: 95.52, cluster_split_k 64 64 13: 84.37, persistent 128 256 3: 41.33, persistent 128 256 4 none 3 16 2: 43.79, persistent 128 128 6: 37.87, persistent 128 64 8: 56.59, persistent 64 128 8: 44.88, persistent 64 64 13: 65.41}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 16}
      problem: 'matmul 4096 17920 1536 bfloat16: silu, mul'
      floor_us: 292.84
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 360.3, persistent 128 256 4 b 3 16 2: 280.08, cluster_split_k 128 256 4: 332.3, cluster_split_k 128 128 6: 418.85, cluster_split_k 128 128 6 none 2: 673.49, cluster_split_k 128 64 9: 624.96, cluster_split_k 64 128 9: 542.13, cluster_split_k 64 128 9 none 2: 940.08, cluster_split_k 64 64 13: 795.82, persistent 128 256 3: 280.42, persistent 128 256 4 none 3 16 2: 280.7, persistent 128 128 6: 373.52, persistent 128 64 8: 609.81, persistent 64 128 8: 530.8, persistent 64 64 13: 807.89}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 16}
      problem: 'matmul 4096 1536 8960 bfloat16: add'
      floor_us: 146.42
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 147.65, cluster_split_k 128 256 4: 191.57, cluster_split_k 128 128 6: 197.06, cluster_split_k 128 128 6 none 2: 255.23, cluster_split_k 128 64 9: 334.43, cluster_split_k 64 128 9: 287.06, cluster_split_k 64 128 9 none 2: 370.91, cluster_split_k 64 64 13: 438.67, persistent 128 256 3: 188.86, persistent 128 256 4 none 3 16 2: 189.41, persistent 128 128 6: 189.47, persistent 128 64 8: 310.75, persistent 64 128 8: 264.43, persistent 64 64 13: 392.22}
    - step: layers_0_input_layernorm
      sizes: {batch_size: 32}
      problem: 'loops along cols 8192 1536 bfloat16: mul, sum, div, add, rsqrt'
      floor_us: 15.93
      bound: memory
      plain: loops
      planned: loops 8 256
      us: {loops: 1229.34, loops 8 256: 23.58, loops 8 512 512: 34.77, loops 8 64 128: 22.4, loops 16 32 128: 25.65, loops 4 512 512: 33.41}
    - step: layers_0_self_attn_q_k_v_proj
      sizes: {batch_size: 32}
      problem: 'matmul 8192 2048 1536 bfloat16: add, mul, neg, concat'
      floor_us: 66.93
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 120.29, persistent 128 256 4 b 3 16 2: 124.14, cluster_split_k 128 256 4: 106.42, cluster_split_k 128 128 6: 128.86, cluster_split_k 128 128 6 none 2: 190.75, cluster_split_k 64 128 9: 162.85, cluster_split_k 64 128 9 none 2: 280.51, persistent 128 256 3: 119.34, persistent 128 256 4 none 3 16 2: 130.22, persistent 128 128 6: 144.94, persistent 64 128 8: 182.59}
    - step: layers_0_self_attn_attention
      sizes: {batch_size: 32}
      problem: attention 32 12 256 128 256 bfloat16
      floor_us: 18.58
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 79.98, sm90_flash_attention: 32.06, sm80_flash_attention false 3: 79.25, sm90_flash_attention 128 64: 38.67, sm90_flash_attention 64: 42.34, sm90_flash_attention 64 64: 43.07}
    - step: layers_0_self_attn_o_proj
      sizes: {batch_size: 32}
      problem: 'matmul 8192 1536 1536 bfloat16: add'
      floor_us: 50.2
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 66.78, cluster_split_k 128 256 4: 71.89, cluster_split_k 128 128 6: 87.02, cluster_split_k 128 128 6 none 2: 134.56, cluster_split_k 128 64 9: 130.43, cluster_split_k 64 128 9: 107.25, cluster_split_k 64 128 9 none 2: 187.57, cluster_split_k 64 64 13: 169.55, persistent 128 256 3: 62.29, persistent 128 256 4 none 3 16 2: 66.48, persistent 128 128 6: 71.65, persistent 128 64 8: 111.42, persistent 64 128 8: 90.42, persistent 64 64 13: 132.21}
    - step: layers_0_mlp_gate_up_proj
      sizes: {batch_size: 32}
      problem: 'matmul 8192 17920 1536 bfloat16: silu, mul'
      floor_us: 585.68
      bound: compute
      plain: cublaslt
      planned: persistent 128 256 4 b 3 16 2
      us: {cublaslt: 755.7, persistent 128 256 4 b 3 16 2: 553.66, cluster_split_k 128 256 4: 661.68, cluster_split_k 128 128 6: 830.8, cluster_split_k 128 128 6 none 2: 1364.51, cluster_split_k 128 64 9: 1242.48, cluster_split_k 64 128 9: 1077.6, cluster_split_k 64 128 9 none 2: 1936.58, cluster_split_k 64 64 13: 1623.34, persistent 128 256 3: 564.29, persistent 128 256 4 none 3 16 2: 563.82, persistent 128 128 6: 772.29, persistent 128 64 8: 1242.27, persistent 64 128 8: 1114.24, persistent 64 64 13: 1682.51}
    - step: layers_0_mlp_down_proj
      sizes: {batch_size: 32}
      problem: 'matmul 8192 1536 8960 bfloat16: add'
      floor_us: 292.84
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 295.06, cluster_split_k 128 256 4: 304.27, cluster_split_k 128 128 6: 476.4, cluster_split_k 128 128 6 none 2: 648.08, cluster_split_k 128 64 9: 871.63, cluster_split_k 64 128 9: 644.34, cluster_split_k 64 128 9 none 2: 718.05, cluster_split_k 64 64 13: 1214.08, persistent 128 256 3: 295.1, persistent 128 256 4 none 3 16 2: 290.58, persistent 128 128 6: 386.98, persistent 128 64 8: 640.72, persistent 64 128 8: 551.6, persistent 64 64 13: 811.86}
  resnet:
    program: |
      """The stem and a block of each of the first two stages of ResNet-18, in bfloat16 with random weights."""

      import torch
      from torch import Tensor
      from transformers import ResNetConfig, ResNetModel

      family = "resnet"


      class Model(ResNetModel):
          def __init__(self, config: ResNetConfig) -> None:
              super().__init__(config)
              self.to(torch.bfloat16)


      def get_init_inputs() -> list[ResNetConfig]:
          sizes = {"hidden_sizes": [64, 128], "depths": [1, 1]}
          return [ResNetConfig(layer_type="basic", **sizes)]


      def get_inputs() -> dict[str, Tensor]:
          return {"pixel_values": torch.randn(8, 3, 224, 224, dtype=torch.bfloat16)}


      def get_dynamic_shapes() -> dict:
          return {"pixel_values": {0: torch.export.Dim("batch_size", min=2, max=32)}}
    rows:
    - step: embedder_embedder_convolution
      problem: 'convolution 8 64 112 112 bfloat16: mul, add, relu, max'
      floor_us: 2.45
      bound: compute
      plain: direct 1 4 12 32 4
      planned: direct 1 4 8 64 8
      us: {direct 1 4 12 32 4: 39.84, direct 1 4 8 64 8: 37.06, direct 1 8 8 32 8: 35.94, direct 1 4 8 32 4: 39.31, direct 1 3 28 32 8: 45.09}
    - step: encoder_stages_0_layers_0_layer_0_convolution
      problem: 'convolution of 9 taps 25088 64 576 bfloat16: mul, add, relu'
      floor_us: 2.4
      bound: compute
      plain: cluster_split_k 64 64 4
      planned: sliding 256 64 7 none 11
      us: {cluster_split_k 64 64 4: 10.29, sliding 256 64 7 none 11: 10.13, cluster_split_k 128 64 9: 13.12, cluster_split_k 128 64 4: 10.59, cluster_split_k 64 64 13: 14.56, cluster_split_k 64 64 7: 12.22, cluster_split_k 64 64 3: 10.64, persistent 128 64 8: 13.31, persistent 64 64 13: 11.57, persistent 128 64 8 none 11: 13.2, persistent 64 64 13 none 11: 11.17, sliding 128 64 13: 10.96, sliding 256 64 7: 10.18, sliding 128 64 13 none 11: 10.7}
    - step: encoder_stages_0_layers_0_layer_1_convolution
      problem: 'convolution of 9 taps 25088 64 576 bfloat16: mul, add, relu'
      floor_us: 3.07
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: sliding 256 64 7 none 11
      us: {cluster_split_k 64 64 4: 10.37, sliding 256 64 7 none 11: 10.53, cluster_split_k 128 64 9: 13.47, cluster_split_k 128 64 4: 10.83, cluster_split_k 64 64 13: 14.82, cluster_split_k 64 64 7: 12.62, cluster_split_k 64 64 3: 10.82, persistent 128 64 8: 14.03, persistent 64 64 13: 12.93, persistent 128 64 8 none 11: 13.18, persistent 64 64 13 none 11: 11.74, sliding 128 64 13: 11.26, sliding 256 64 7: 10.53, sliding 128 64 13 none 11: 10.98}
    - step: encoder_stages_1_layers_0_layer_0_convolution
      problem: 'convolution of 9 taps 6272 128 576 bfloat16: mul, add, relu'
      floor_us: 1.57
      bound: latency
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 64 128 9
      us: {cluster_split_k 64 64 4: 7.74, cluster_split_k 64 128 9: 7.63, cluster_split_k 128 128 6: 9.18, cluster_split_k 128 128 6 none 2: 10.66, cluster_split_k 128 64 9: 8.32, cluster_split_k 128 64 4: 7.98, cluster_split_k 64 128 9 none 2: 13.23, cluster_split_k 64 128 4: 7.49, cluster_split_k 64 64 13: 10.24, cluster_split_k 64 64 7: 7.78, cluster_split_k 64 64 3: 8.14, persistent 128 128 6: 9.95, persistent 128 64 8: 8.7, persistent 64 128 8: 8.54, persistent 64 64 13: 9.47, persistent 128 128 6 none 11: 10.05, persistent 128 64 8 none 11: 8.83, persistent 64 128 8 none 11: 8.35, persistent 64 64 13 none 11: 9.55, split_k 128 128 6 none 2: 11.55}
    - step: encoder_stages_1_layers_0_layer_1_convolution
      problem: convolution of 9 taps 6272 128 1152 bfloat16
      floor_us: 2.4
      bound: compute
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 64 128 9 b
      us: {cluster_split_k 64 64 4: 9.9, cluster_split_k 64 128 9 b: 11.15, cluster_split_k 128 128 6: 11.1, cluster_split_k 128 128 6 none 2: 11.47, cluster_split_k 128 64 9: 11.23, cluster_split_k 64 128 9: 8.75, cluster_split_k 64 128 9 none 2: 15.09, cluster_split_k 64 64 13: 12.9, persistent 128 128 6: 11.82, persistent 128 64 8: 10.85, persistent 64 128 8: 9.44, persistent 64 64 13: 12.35, persistent 128 128 6 none 11: 11.86, persistent 128 64 8 none 11: 11.28, persistent 64 128 8 none 11: 9.82, persistent 64 64 13 none 11: 12.53, sliding 128 128 7: 11.39, sliding 128 64 13: 8.91, sliding 256 64 7: 11.81, sliding 128 128 7 none 11: 11.49, sliding 128 64 13 none 11: 8.98, sliding 256 64 7 none 11: 11.78, split_k 128 128 6 none 2: 12.96}
    - step: encoder_stages_1_layers_0_shortcut_convolution
      problem: 'convolution of 1 taps 6272 128 64 bfloat16: mul, add, relu'
      floor_us: 2.04
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 128 64 9
      us: {cluster_split_k 64 64 4: 6.62, cluster_split_k 128 64 9: 7.25, cluster_split_k 128 128 6: 8.5, cluster_split_k 128 64 4: 7.22, cluster_split_k 64 128 9: 7.14, cluster_split_k 64 128 4: 7.06, cluster_split_k 64 64 13: 8.46, cluster_split_k 64 64 7: 6.72, cluster_split_k 64 64 3: 7.18, persistent 128 128 6: 8.98, persistent 128 64 8: 7.74, persistent 64 128 8: 7.97, persistent 64 64 13: 9.31, persistent 128 128 6 none 11: 9.23, persistent 128 64 8 none 11: 7.62, persistent 64 128 8 none 11: 7.86, persistent 64 64 13 none 11: 8.19}
    - step: embedder_embedder_convolution
      sizes: {batch_size: 4}
      problem: 'convolution 4 64 112 112 bfloat16: mul, add, relu, max'
      floor_us: 1.23
      bound: latency
      plain: direct 1 2 14 32 4
      planned: direct 1 2 14 64 8
      us: {direct 1 2 14 32 4: 27.92, direct 1 2 14 64 8: 26.1, direct 1 4 14 32 8: 24.51, direct 1 4 8 32 8: 23.92, direct 1 2 8 64 4: 26.56}
    - step: encoder_stages_0_layers_0_layer_0_convolution
      sizes: {batch_size: 4}
      problem: 'convolution of 9 taps 12544 64 576 bfloat16: mul, add, relu'
      floor_us: 1.2
      bound: latency
      plain: cluster_split_k 64 64 4
      planned: sliding 128 64 13 none 11
      us: {cluster_split_k 64 64 4: 7.76, sliding 128 64 13 none 11: 7.7, cluster_split_k 128 64 9: 8.3, cluster_split_k 128 64 4: 8.27, cluster_split_k 64 64 13: 10.08, cluster_split_k 64 64 7: 7.5, cluster_split_k 64 64 3: 7.92, persistent 128 64 8: 8.8, persistent 64 64 13: 9.31, persistent 128 64 8 none 11: 9.18, persistent 64 64 13 none 11: 9.04, sliding 128 64 13: 7.49, sliding 256 64 7: 9.44, sliding 256 64 7 none 11: 9.74}
    - step: encoder_stages_0_layers_0_layer_1_convolution
      sizes: {batch_size: 4}
      problem: 'convolution of 9 taps 12544 64 576 bfloat16: mul, add, relu'
      floor_us: 1.55
      bound: latency
      plain: cluster_split_k 64 64 4
      planned: sliding 128 64 13 none 11
      us: {cluster_split_k 64 64 4: 7.68, sliding 128 64 13 none 11: 7.73, cluster_split_k 128 64 9: 8.37, cluster_split_k 128 64 4: 8.35, cluster_split_k 64 64 13: 10.1, cluster_split_k 64 64 7: 7.78, cluster_split_k 64 64 3: 7.82, persistent 128 64 8: 9.01, persistent 64 64 13: 9.87, persistent 128 64 8 none 11: 8.98, persistent 64 64 13 none 11: 9.6, sliding 128 64 13: 7.49, sliding 256 64 7: 9.87, sliding 256 64 7 none 11: 9.97}
    - step: encoder_stages_1_layers_0_layer_1_convolution
      sizes: {batch_size: 4}
      problem: convolution of 9 taps 3136 128 1152 bfloat16
      floor_us: 1.2
      bound: latency
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 64 64 13
      us: {cluster_split_k 64 64 4: 8.02, cluster_split_k 64 64 13: 7.79, cluster_split_k 128 128 6: 10.83, cluster_split_k 128 128 6 none 2: 11.14, cluster_split_k 128 64 9: 9.33, cluster_split_k 64 128 9: 8.18, cluster_split_k 64 128 9 none 2: 8.69, persistent 128 128 6: 11.39, persistent 128 64 8: 10.26, persistent 64 128 8: 8.78, persistent 64 64 13: 8.51, persistent 128 128 6 none 11: 11.42, persistent 128 64 8 none 11: 9.71, persistent 64 128 8 none 11: 8.8, persistent 64 64 13 none 11: 8.69, sliding 128 128 7: 11.02, sliding 128 64 13: 8.45, sliding 256 64 7: 11.44, sliding 128 128 7 none 11: 11.12, sliding 128 64 13 none 11: 8.46, sliding 256 64 7 none 11: 11.33}
    - step: encoder_stages_1_layers_0_shortcut_convolution
      sizes: {batch_size: 4}
      problem: 'convolution of 1 taps 3136 128 64 bfloat16: mul, add, relu'
      floor_us: 1.02
      bound: latency
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 128 32 10
      us: {cluster_split_k 64 64 4: 5.68, cluster_split_k 128 32 10: 5.84, cluster_split_k 128 128 6: 8.3, cluster_split_k 128 64 9: 6.96, cluster_split_k 128 64 4: 6.91, cluster_split_k 64 128 9: 6.75, cluster_split_k 64 128 4: 6.56, cluster_split_k 64 64 13: 5.7, cluster_split_k 64 64 7: 5.66, cluster_split_k 64 64 3: 5.92, persistent 128 128 6: 8.74, persistent 128 64 8: 7.33, persistent 64 128 8: 7.55, persistent 64 64 13: 6.78, persistent 128 128 6 none 11: 9.07, persistent 128 64 8 none 11: 7.55, persistent 64 128 8 none 11: 7.41, persistent 64 64 13 none 11: 6.35}
    - step: embedder_embedder_convolution
      sizes: {batch_size: 16}
      problem: 'convolution 16 64 112 112 bfloat16: mul, add, relu, max'
      floor_us: 4.9
      bound: compute
      plain: direct 1 6 8 32 8
      planned: direct 1 4 8 64 8
      us: {direct 1 6 8 32 8: 72.26, direct 1 4 8 64 8: 62.43, direct 1 6 14 32 8: 62.16, direct 1 8 12 32 8: 70.88, direct 1 4 8 32 4: 66.61}
    - step: encoder_stages_0_layers_0_layer_0_convolution
      sizes: {batch_size: 16}
      problem: 'convolution of 9 taps 50176 64 576 bfloat16: mul, add, relu'
      floor_us: 4.8
      bound: compute
      plain: cluster_split_k 64 64 4
      planned: sliding 256 64 7 none 11
      us: {cluster_split_k 64 64 4: 17.6, sliding 256 64 7 none 11: 13.95, cluster_split_k 128 64 9: 20.26, cluster_split_k 128 64 4: 17.65, cluster_split_k 64 64 13: 24.43, cluster_split_k 64 64 7: 18.74, cluster_split_k 64 64 3: 18.5, persistent 128 64 8: 16.62, persistent 64 64 13: 16.7, persistent 128 64 8 none 11: 16.82, persistent 64 64 13 none 11: 16.8, sliding 128 64 13: 16.78, sliding 256 64 7: 14.96, sliding 128 64 13 none 11: 15.04}
    - step: encoder_stages_0_layers_0_layer_1_convolution
      sizes: {batch_size: 16}
      problem: 'convolution of 9 taps 50176 64 576 bfloat16: mul, add, relu'
      floor_us: 6.12
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: sliding 256 64 7 none 11
      us: {cluster_split_k 64 64 4: 17.95, sliding 256 64 7 none 11: 14.46, cluster_split_k 128 64 9: 20.35, cluster_split_k 128 64 4: 18.02, cluster_split_k 64 64 13: 25.86, cluster_split_k 64 64 7: 19.17, cluster_split_k 64 64 3: 18.56, persistent 128 64 8: 19.09, persistent 64 64 13: 20.02, persistent 128 64 8 none 11: 17.55, persistent 64 64 13 none 11: 17.17, sliding 128 64 13: 18.35, sliding 256 64 7: 15.92, sliding 128 64 13 none 11: 16.03}
    - step: encoder_stages_1_layers_0_layer_0_convolution
      sizes: {batch_size: 16}
      problem: 'convolution of 9 taps 12544 128 576 bfloat16: mul, add, relu'
      floor_us: 3.1
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 128 128 6
      us: {cluster_split_k 64 64 4: 10.37, cluster_split_k 128 128 6: 9.14, cluster_split_k 128 128 6 none 2: 17.82, cluster_split_k 128 64 9: 13.09, cluster_split_k 128 64 4: 10.37, cluster_split_k 64 128 9: 11.92, cluster_split_k 64 128 9 none 2: 18.66, cluster_split_k 64 128 4: 9.1, cluster_split_k 64 64 13: 14.77, cluster_split_k 64 64 7: 12.22, cluster_split_k 64 64 3: 10.54, persistent 128 128 6: 10.05, persistent 128 64 8: 12.85, persistent 64 128 8: 11.79, persistent 64 64 13: 11.2, persistent 128 128 6 none 11: 10.0, persistent 128 64 8 none 11: 12.58, persistent 64 128 8 none 11: 10.7, persistent 64 64 13 none 11: 11.09}
    - step: encoder_stages_1_layers_0_layer_1_convolution
      sizes: {batch_size: 16}
      problem: convolution of 9 taps 12544 128 1152 bfloat16
      floor_us: 4.8
      bound: compute
      plain: cluster_split_k 64 64 4
      planned: sliding 256 64 7 none 11
      us: {cluster_split_k 64 64 4: 14.37, sliding 256 64 7 none 11: 11.68, cluster_split_k 128 128 6: 12.54, cluster_split_k 128 128 6 none 2: 19.92, cluster_split_k 128 64 9: 17.76, cluster_split_k 64 128 9: 14.67, cluster_split_k 64 128 9 none 2: 22.03, cluster_split_k 64 64 13: 19.17, persistent 128 128 6: 12.56, persistent 128 64 8: 17.46, persistent 64 128 8: 14.16, persistent 64 64 13: 15.49, persistent 128 128 6 none 11: 12.19, persistent 128 64 8 none 11: 17.74, persistent 64 128 8 none 11: 14.21, persistent 64 64 13 none 11: 15.66, sliding 128 128 7: 11.18, sliding 128 64 13: 12.16, sliding 256 64 7: 11.95, sliding 128 128 7 none 11: 11.82, sliding 128 64 13 none 11: 12.35}
    - step: encoder_stages_1_layers_0_shortcut_convolution
      sizes: {batch_size: 16}
      problem: 'convolution of 1 taps 12544 128 64 bfloat16: mul, add, relu'
      floor_us: 4.07
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: cluster_split_k 128 128 6
      us: {cluster_split_k 64 64 4: 7.74, cluster_split_k 128 128 6: 8.66, cluster_split_k 128 64 9: 11.04, cluster_split_k 128 64 4: 8.8, cluster_split_k 64 128 9: 10.45, cluster_split_k 64 128 4: 8.53, cluster_split_k 64 64 13: 11.47, cluster_split_k 64 64 7: 9.62, cluster_split_k 64 64 3: 8.27, persistent 128 128 6: 9.07, persistent 128 64 8: 11.58, persistent 64 128 8: 11.82, persistent 64 64 13: 11.44, persistent 128 128 6 none 11: 9.57, persistent 128 64 8 none 11: 9.89, persistent 64 128 8 none 11: 10.22, persistent 64 64 13 none 11: 9.66}
    - step: pooler
      sizes: {batch_size: 16}
      problem: 'loops along cols 2048 784 bfloat16: sum, div'
      floor_us: 1.02
      bound: latency
      plain: loops
      planned: loops 8 32 128
      us: {loops: 45.58, loops 8 32 128: 4.3, loops 8 64 128: 4.29, loops 8 8 128: 5.18, loops 16 32 128: 4.21, loops 4 256: 5.5}
    - step: embedder_embedder_convolution
      sizes: {batch_size: 32}
      problem: 'convolution 32 64 112 112 bfloat16: mul, add, relu, max'
      floor_us: 9.81
      bound: compute
      plain: direct 1 6 8 32 8
      planned: direct 1 6 8 64 8
      us: {direct 1 6 8 32 8: 129.66, direct 1 6 8 64 8: 113.39, direct 1 8 12 32 8: 120.75, direct 1 6 14 32 8: 115.23, direct 1 4 8 32 4: 121.82}
    - step: encoder_stages_0_layers_0_layer_0_convolution
      sizes: {batch_size: 32}
      problem: 'convolution of 9 taps 100352 64 576 bfloat16: mul, add, relu'
      floor_us: 9.61
      bound: compute
      plain: cluster_split_k 64 64 4
      planned: sliding 256 64 7 none 11
      us: {cluster_split_k 64 64 4: 31.42, sliding 256 64 7 none 11: 22.18, cluster_split_k 128 64 9: 35.94, cluster_split_k 128 64 4: 28.77, cluster_split_k 64 64 13: 44.13, cluster_split_k 64 64 7: 35.04, cluster_split_k 64 64 3: 31.41, persistent 128 64 8: 27.31, persistent 64 64 13: 27.14, persistent 128 64 8 none 11: 26.06, persistent 64 64 13 none 11: 28.43, sliding 128 64 13: 27.02, sliding 256 64 7: 25.26, sliding 128 64 13 none 11: 22.64}
    - step: encoder_stages_0_layers_0_layer_1_convolution
      sizes: {batch_size: 32}
      problem: 'convolution of 9 taps 100352 64 576 bfloat16: mul, add, relu'
      floor_us: 12.22
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: sliding 256 64 7 none 11
      us: {cluster_split_k 64 64 4: 32.96, sliding 256 64 7 none 11: 24.74, cluster_split_k 128 64 9: 39.07, cluster_split_k 128 64 4: 30.53, cluster_split_k 64 64 13: 49.18, cluster_split_k 64 64 7: 36.74, cluster_split_k 64 64 3: 31.81, persistent 128 64 8: 35.01, persistent 64 64 13: 34.0, persistent 128 64 8 none 11: 30.1, persistent 64 64 13 none 11: 29.1, sliding 128 64 13: 30.45, sliding 256 64 7: 30.46, sliding 128 64 13 none 11: 24.91}
    - step: encoder_stages_1_layers_0_layer_0_convolution
      sizes: {batch_size: 32}
      problem: 'convolution of 9 taps 25088 128 576 bfloat16: mul, add, relu'
      floor_us: 6.14
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: persistent 64 128 8 b 11
      us: {cluster_split_k 64 64 4: 18.05, persistent 64 128 8 b 11: 15.79, cluster_split_k 128 128 6: 15.58, cluster_split_k 128 128 6 none 2: 26.35, cluster_split_k 128 64 9: 20.54, cluster_split_k 128 64 4: 17.22, cluster_split_k 64 128 9: 19.23, cluster_split_k 64 128 9 none 2: 34.02, cluster_split_k 64 128 4: 15.52, cluster_split_k 64 64 13: 25.7, cluster_split_k 64 64 7: 19.86, cluster_split_k 64 64 3: 18.06, persistent 128 128 6: 15.57, persistent 128 64 8: 16.59, persistent 64 128 8: 15.39, persistent 64 64 13: 17.15, persistent 128 128 6 none 11: 14.72, persistent 128 64 8 none 11: 15.86, persistent 64 128 8 none 11: 13.49, persistent 64 64 13 none 11: 16.66}
    - step: encoder_stages_1_layers_0_layer_1_convolution
      sizes: {batch_size: 32}
      problem: convolution of 9 taps 25088 128 1152 bfloat16
      floor_us: 9.61
      bound: compute
      plain: cluster_split_k 64 64 4
      planned: sliding 128 128 7 b 11
      us: {cluster_split_k 64 64 4: 27.58, sliding 128 128 7 b 11: 18.51, cluster_split_k 128 128 6: 20.8, cluster_split_k 128 128 6 none 2: 29.78, cluster_split_k 128 64 9: 28.86, cluster_split_k 64 128 9: 23.33, cluster_split_k 64 128 9 none 2: 41.52, cluster_split_k 64 64 13: 36.19, persistent 128 128 6: 20.05, persistent 128 64 8: 24.26, persistent 64 128 8: 19.1, persistent 64 64 13: 25.46, persistent 128 128 6 none 11: 19.95, persistent 128 64 8 none 11: 24.86, persistent 64 128 8 none 11: 19.49, persistent 64 64 13 none 11: 25.73, sliding 128 128 7: 17.55, sliding 128 64 13: 19.87, sliding 256 64 7: 18.03, sliding 128 128 7 none 11: 17.63, sliding 128 64 13 none 11: 20.16, sliding 256 64 7 none 11: 17.89}
    - step: encoder_stages_1_layers_0_shortcut_convolution
      sizes: {batch_size: 32}
      problem: 'convolution of 1 taps 25088 128 64 bfloat16: mul, add, relu'
      floor_us: 8.14
      bound: memory
      plain: cluster_split_k 64 64 4
      planned: persistent 128 64 8 none 11
      us: {cluster_split_k 64 64 4: 11.97, persistent 128 64 8 none 11: 13.3, cluster_split_k 128 128 6: 14.27, cluster_split_k 128 64 9: 15.62, cluster_split_k 128 64 4: 14.35, cluster_split_k 64 128 9: 15.06, cluster_split_k 64 128 4: 13.09, cluster_split_k 64 64 13: 19.7, cluster_split_k 64 64 7: 13.6, cluster_split_k 64 64 3: 13.36, persistent 128 128 6: 17.07, persistent 128 64 8: 16.1, persistent 64 128 8: 16.53, persistent 64 64 13: 19.09, persistent 128 128 6 none 11: 14.86, persistent 64 128 8 none 11: 13.54, persistent 64 64 13 none 11: 15.55}
    - step: pooler
      sizes: {batch_size: 32}
      problem: 'loops along cols 4096 784 bfloat16: sum, div'
      floor_us: 2.04
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 44.96, loops 8 32 128: 5.07, loops 8 64 128: 5.5, loops 8 8 128: 5.39, loops 16 32 128: 4.9, loops 4 256: 8.14}
  vit:
    program: |
      """The embedding and a layer of ViT-S/16, in bfloat16 with random weights."""

      import torch
      from torch import Tensor
      from transformers import ViTConfig, ViTModel

      family = "vit"


      class Model(ViTModel):
          def __init__(self, config: ViTConfig) -> None:
              super().__init__(config)
              self.to(torch.bfloat16)


      def get_init_inputs() -> list[ViTConfig]:
          sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
          return [ViTConfig(num_hidden_layers=1, **sizes)]


      def get_inputs() -> dict[str, Tensor]:
          return {"pixel_values": torch.randn(8, 3, 224, 224, dtype=torch.bfloat16)}


      def get_dynamic_shapes() -> dict:
          return {"pixel_values": {0: torch.export.Dim("batch_size", min=2, max=32)}}
    rows:
    - step: embeddings_patch_embeddings_projection_5
      problem: loops along rows 1204224 1 bfloat16
      floor_us: 1.52
      bound: latency
      plain: loops
      planned: loops 8
      us: {loops: 9.55, loops 8: 5.79, loops 16: 7.26, loops 4: 5.71}
    - step: embeddings_patch_embeddings_projection
      problem: matmul 1568 384 768 bfloat16
      floor_us: 1.33
      bound: latency
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 7.89, cluster_split_k 128 256 4: 14.19, cluster_split_k 128 128 6: 9.95, cluster_split_k 128 128 6 none 2: 11.52, cluster_split_k 128 64 9: 8.7, cluster_split_k 128 64 4: 8.5, cluster_split_k 64 128 9: 7.63, cluster_split_k 64 128 9 none 2: 13.52, cluster_split_k 64 128 4: 8.37, cluster_split_k 64 64 13: 9.94, cluster_split_k 64 64 7: 8.66, cluster_split_k 64 64 4: 8.18, cluster_split_k 64 64 3: 8.61, persistent 128 256 3: 14.46, persistent 128 256 4 none 3 16 2: 14.83, persistent 128 128 6: 10.38, persistent 128 64 8: 9.18, persistent 64 128 8: 8.69, persistent 64 64 13: 9.74, persistent 128 128 6 none 11: 10.35, persistent 128 64 8 none 11: 9.02, persistent 64 128 8 none 11: 8.78, persistent 64 64 13 none 11: 9.94}
    - step: layers_0_layernorm_before_as_bfloat16
      problem: 'loops along cols 1576 384 bfloat16: add, concat, sum, div, sub, mul, rsqrt'
      floor_us: 1.2
      bound: latency
      plain: loops
      planned: loops 8 32 128
      us: {loops: 603.31, loops 8 32 128: 6.37, loops 8 64 128: 5.89, loops 8 8 128: 10.29, loops 16 32 128: 5.95, loops 4 32 128: 6.74}
    - step: layers_0_attention_q_k_v_proj
      problem: 'matmul 1576 1152 384 bfloat16: add'
      floor_us: 1.81
      bound: latency
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 7.98, cluster_split_k 128 256 4: 10.35, cluster_split_k 128 128 6: 8.35, cluster_split_k 128 64 9: 10.4, cluster_split_k 128 64 4: 9.28, cluster_split_k 64 128 9: 10.3, cluster_split_k 64 128 4: 8.4, cluster_split_k 64 64 13: 13.18, cluster_split_k 64 64 7: 10.51, cluster_split_k 64 64 4: 10.19, cluster_split_k 64 64 3: 8.69, persistent 128 256 3: 11.28, persistent 128 256 4 none 3 16 2: 11.74, persistent 128 128 6: 8.64, persistent 128 64 8: 9.98, persistent 64 128 8: 9.49, persistent 64 64 13: 10.32, persistent 128 128 6 none 11: 9.17, persistent 128 64 8 none 11: 10.59, persistent 64 128 8 none 11: 9.12, persistent 64 64 13 none 11: 10.02}
    - step: layers_0_attention_attention
      problem: attention 8 6 197 64 197 bfloat16
      floor_us: 1.53
      bound: latency
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 12.42, sm90_flash_attention: 8.8, sm80_flash_attention false 3: 12.62, sm90_flash_attention 128 64: 8.67, sm90_flash_attention 64: 9.84, sm90_flash_attention 64 64: 10.32, sm90_flash_attention 192: 10.19}
    - step: layers_0_attention_o_proj
      problem: 'matmul 1576 384 384 bfloat16: add'
      floor_us: 1.24
      bound: latency
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 6.85, cluster_split_k 128 256 4: 10.91, cluster_split_k 128 128 6: 8.29, cluster_split_k 128 64 9: 6.51, cluster_split_k 128 64 4: 6.45, cluster_split_k 64 128 9: 6.58, cluster_split_k 64 128 4: 6.35, cluster_split_k 64 64 13: 8.06, cluster_split_k 64 64 7: 6.77, cluster_split_k 64 64 4: 6.4, cluster_split_k 64 64 3: 6.42, persistent 128 256 3: 11.31, persistent 128 256 4 none 3 16 2: 11.79, persistent 128 128 6: 8.66, persistent 128 64 8: 7.23, persistent 64 128 8: 7.44, persistent 64 64 13: 8.03, persistent 128 128 6 none 11: 8.69, persistent 128 64 8 none 11: 7.38, persistent 64 128 8 none 11: 7.41, persistent 64 64 13 none 11: 7.5}
    - step: layers_0_mlp_fc1
      problem: 'matmul 1576 1536 384 bfloat16: add, gelu'
      floor_us: 2.41
      bound: compute
      plain: cublaslt
      planned: persistent 64 64 13 none 11
      us: {cublaslt: 12.18, persistent 64 64 13 none 11: 12.18, cluster_split_k 128 256 4: 11.98, cluster_split_k 128 128 6: 13.9, cluster_split_k 128 64 9: 15.09, cluster_split_k 128 64 4: 12.88, cluster_split_k 64 128 9: 14.42, cluster_split_k 64 128 4: 11.58, cluster_split_k 64 64 13: 17.1, cluster_split_k 64 64 7: 14.27, cluster_split_k 64 64 4: 12.11, cluster_split_k 64 64 3: 12.27, persistent 128 256 3: 12.9, persistent 128 256 4 none 3 16 2: 13.17, persistent 128 128 6: 14.35, persistent 128 64 8: 14.43, persistent 64 128 8: 13.57, persistent 64 64 13: 14.56, persistent 128 128 6 none 11: 13.25, persistent 128 64 8 none 11: 13.22, persistent 64 128 8 none 11: 12.26}
    - step: layers_0_mlp_fc2
      problem: 'matmul 1576 384 1536 bfloat16: add'
      floor_us: 2.67
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 9.62, cluster_split_k 128 256 4: 21.06, cluster_split_k 128 128 6: 13.41, cluster_split_k 128 128 6 none 2: 12.77, cluster_split_k 128 64 9: 11.07, cluster_split_k 64 128 9: 9.39, cluster_split_k 64 128 9 none 2: 15.46, cluster_split_k 64 64 13: 13.17, persistent 128 256 3: 21.52, persistent 128 256 4 none 3 16 2: 21.95, persistent 128 128 6: 13.71, persistent 128 64 8: 12.0, persistent 64 128 8: 10.46, persistent 64 64 13: 12.66}
    - step: layers_0_attention_q_k_v_proj
      sizes: {batch_size: 4}
      problem: 'matmul 788 1152 384 bfloat16: add'
      floor_us: 1.05
      bound: latency
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 7.1, cluster_split_k 128 256 4: 10.02, cluster_split_k 128 128 6: 7.84, cluster_split_k 128 64 9: 6.27, cluster_split_k 128 64 4: 6.77, cluster_split_k 64 128 9: 6.9, cluster_split_k 64 128 4: 6.66, cluster_split_k 64 64 13: 8.7, cluster_split_k 64 64 7: 7.14, cluster_split_k 64 64 4: 6.85, cluster_split_k 64 64 3: 6.82, persistent 128 256 3: 10.8, persistent 128 256 4 none 3 16 2: 11.31, persistent 128 128 6: 8.03, persistent 128 64 8: 7.15, persistent 64 128 8: 7.76, persistent 64 64 13: 8.18, persistent 128 128 6 none 11: 8.54, persistent 128 64 8 none 11: 7.65, persistent 64 128 8 none 11: 7.54, persistent 64 64 13 none 11: 7.95}
    - step: layers_0_mlp_fc1
      sizes: {batch_size: 4}
      problem: 'matmul 788 1536 384 bfloat16: add, gelu'
      floor_us: 1.33
      bound: latency
      plain: cublaslt
      planned: cluster_split_k 64 192 6
      us: {cublaslt: 9.65, cluster_split_k 64 192 6: 8.21, cluster_split_k 128 256 4: 11.66, cluster_split_k 128 128 6: 8.75, cluster_split_k 128 64 9: 10.27, cluster_split_k 128 64 4: 8.42, cluster_split_k 64 128 9: 10.08, cluster_split_k 64 128 4: 8.56, cluster_split_k 64 64 13: 11.14, cluster_split_k 64 64 7: 9.22, cluster_split_k 64 64 4: 7.74, cluster_split_k 64 64 3: 7.7, persistent 128 256 3: 12.26, persistent 128 256 4 none 3 16 2: 12.72, persistent 128 128 6: 9.46, persistent 128 64 8: 10.75, persistent 64 128 8: 10.34, persistent 64 64 13: 10.26, persistent 128 128 6 none 11: 9.38, persistent 128 64 8 none 11: 9.87, persistent 64 128 8 none 11: 9.58, persistent 64 64 13 none 11: 9.22}
    - step: layers_0_mlp_fc2
      sizes: {batch_size: 4}
      problem: 'matmul 788 384 1536 bfloat16: add'
      floor_us: 1.52
      bound: latency
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 8.82, cluster_split_k 128 256 4: 20.5, cluster_split_k 128 128 6: 12.83, cluster_split_k 128 128 6 none 2: 12.48, cluster_split_k 128 64 9: 9.63, cluster_split_k 64 128 9: 8.98, cluster_split_k 64 128 9 none 2: 9.62, cluster_split_k 64 64 13: 8.02, persistent 128 256 3: 20.8, persistent 128 256 4 none 3 16 2: 21.28, persistent 128 128 6: 13.22, persistent 128 64 8: 10.48, persistent 64 128 8: 10.21, persistent 64 64 13: 8.78}
    - step: embeddings_patch_embeddings_projection_5
      sizes: {batch_size: 16}
      problem: loops along rows 2408448 1 bfloat16
      floor_us: 3.05
      bound: memory
      plain: loops
      planned: loops 8
      us: {loops: 15.46, loops 8: 7.44, loops 16: 8.82, loops 4: 7.33}
    - step: embeddings_patch_embeddings_projection
      sizes: {batch_size: 16}
      problem: matmul 3136 384 768 bfloat16
      floor_us: 2.47
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 8.67, cluster_split_k 128 256 4: 14.1, cluster_split_k 128 128 6: 9.71, cluster_split_k 128 128 6 none 2: 17.46, cluster_split_k 128 64 9: 12.59, cluster_split_k 128 64 4: 11.06, cluster_split_k 64 128 9: 11.62, cluster_split_k 64 128 9 none 2: 18.08, cluster_split_k 64 128 4: 10.11, cluster_split_k 64 64 13: 13.81, cluster_split_k 64 64 7: 12.3, cluster_split_k 64 64 4: 10.98, cluster_split_k 64 64 3: 10.77, persistent 128 256 3: 14.32, persistent 128 256 4 none 3 16 2: 14.72, persistent 128 128 6: 10.66, persistent 128 64 8: 12.78, persistent 64 128 8: 10.98, persistent 64 64 13: 12.5, persistent 128 128 6 none 11: 10.53, persistent 128 64 8 none 11: 12.93, persistent 64 128 8 none 11: 11.33, persistent 64 64 13 none 11: 12.43}
    - step: layers_0_layernorm_before_as_bfloat16
      sizes: {batch_size: 16}
      problem: 'loops along cols 3152 384 bfloat16: add, concat, sum, div, sub, mul, rsqrt'
      floor_us: 2.34
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 594.72, loops 8 32 128: 7.38, loops 8 64 128: 6.35, loops 8 8 128: 10.72, loops 16 32 128: 6.75, loops 4 32 128: 8.42}
    - step: layers_0_attention_q_k_v_proj
      sizes: {batch_size: 16}
      problem: 'matmul 3152 1152 384 bfloat16: add'
      floor_us: 3.62
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 10.93, cluster_split_k 128 256 4: 11.38, cluster_split_k 128 128 6: 13.18, cluster_split_k 128 64 9: 17.79, cluster_split_k 128 64 4: 13.73, cluster_split_k 64 128 9: 16.42, cluster_split_k 64 128 4: 12.3, cluster_split_k 64 64 13: 22.16, cluster_split_k 64 64 7: 16.48, cluster_split_k 64 64 4: 15.2, cluster_split_k 64 64 3: 13.84, persistent 128 256 3: 11.68, persistent 128 256 4 none 3 16 2: 12.1, persistent 128 128 6: 11.87, persistent 128 64 8: 14.93, persistent 64 128 8: 13.63, persistent 64 64 13: 15.86, persistent 128 128 6 none 11: 12.06, persistent 128 64 8 none 11: 14.34, persistent 64 128 8 none 11: 12.59, persistent 64 64 13 none 11: 13.79}
    - step: layers_0_attention_attention
      sizes: {batch_size: 16}
      problem: attention 16 6 197 64 197 bfloat16
      floor_us: 3.06
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 15.7, sm90_flash_attention: 12.11, sm80_flash_attention false 3: 16.3, sm90_flash_attention 128 64: 12.48, sm90_flash_attention 64: 12.02, sm90_flash_attention 64 64: 13.12, sm90_flash_attention 192: 14.58}
    - step: layers_0_attention_o_proj
      sizes: {batch_size: 16}
      problem: 'matmul 3152 384 384 bfloat16: add'
      floor_us: 2.39
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 8.45, cluster_split_k 128 256 4: 11.04, cluster_split_k 128 128 6: 8.24, cluster_split_k 128 64 9: 9.74, cluster_split_k 128 64 4: 8.11, cluster_split_k 64 128 9: 9.58, cluster_split_k 64 128 4: 8.13, cluster_split_k 64 64 13: 11.12, cluster_split_k 64 64 7: 9.54, cluster_split_k 64 64 4: 7.86, cluster_split_k 64 64 3: 7.86, persistent 128 256 3: 11.3, persistent 128 256 4 none 3 16 2: 11.79, persistent 128 128 6: 8.61, persistent 128 64 8: 10.53, persistent 64 128 8: 10.19, persistent 64 64 13: 10.61, persistent 128 128 6 none 11: 8.83, persistent 128 64 8 none 11: 10.02, persistent 64 128 8 none 11: 9.54, persistent 64 64 13 none 11: 9.34}
    - step: layers_0_layernorm_after
      sizes: {batch_size: 16}
      problem: 'loops along cols 3152 384 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 1.53
      bound: latency
      plain: loops
      planned: loops 8 32 128
      us: {loops: 303.14, loops 8 32 128: 4.78, loops 8 64 128: 5.36, loops 8 8 128: 5.17, loops 16 32 128: 5.25, loops 4 32 128: 4.54}
    - step: layers_0_mlp_fc1
      sizes: {batch_size: 16}
      problem: 'matmul 3152 1536 384 bfloat16: add, gelu'
      floor_us: 4.83
      bound: compute
      plain: cublaslt
      planned: persistent 64 128 8 none 11
      us: {cublaslt: 17.57, persistent 64 128 8 none 11: 16.83, cluster_split_k 128 256 4: 20.54, cluster_split_k 128 128 6: 19.74, cluster_split_k 128 64 9: 23.92, cluster_split_k 128 64 4: 19.46, cluster_split_k 64 128 9: 22.24, cluster_split_k 64 128 4: 17.74, cluster_split_k 64 64 13: 28.13, cluster_split_k 64 64 7: 22.34, cluster_split_k 64 64 4: 19.62, cluster_split_k 64 64 3: 20.05, persistent 128 256 3: 20.98, persistent 128 256 4 none 3 16 2: 22.4, persistent 128 128 6: 19.47, persistent 128 64 8: 21.25, persistent 64 128 8: 19.76, persistent 64 64 13: 23.33, persistent 128 128 6 none 11: 17.14, persistent 128 64 8 none 11: 18.21, persistent 64 64 13 none 11: 18.56}
    - step: layers_0_mlp_fc2
      sizes: {batch_size: 16}
      problem: 'matmul 3152 384 1536 bfloat16: add'
      floor_us: 4.97
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 13.14, cluster_split_k 128 256 4: 20.9, cluster_split_k 128 128 6: 13.26, cluster_split_k 128 128 6 none 2: 21.23, cluster_split_k 128 64 9: 17.94, cluster_split_k 64 128 9: 15.95, cluster_split_k 64 128 9 none 2: 22.4, cluster_split_k 64 64 13: 20.16, persistent 128 256 3: 21.28, persistent 128 256 4 none 3 16 2: 21.89, persistent 128 128 6: 13.68, persistent 128 64 8: 18.14, persistent 64 128 8: 15.92, persistent 64 64 13: 18.58}
    - step: embeddings_patch_embeddings_projection_5
      sizes: {batch_size: 32}
      problem: loops along rows 4816896 1 bfloat16
      floor_us: 6.1
      bound: memory
      plain: loops
      planned: loops 8
      us: {loops: 26.78, loops 8: 13.63, loops 16: 14.02, loops 4: 12.77}
    - step: embeddings_patch_embeddings_projection
      sizes: {batch_size: 32}
      problem: matmul 6272 384 768 bfloat16
      floor_us: 4.8
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 11.14, cluster_split_k 128 256 4: 15.28, cluster_split_k 128 128 6: 16.32, cluster_split_k 128 128 6 none 2: 25.68, cluster_split_k 128 64 9: 18.4, cluster_split_k 128 64 4: 17.22, cluster_split_k 64 128 9: 16.9, cluster_split_k 64 128 9 none 2: 29.49, cluster_split_k 64 128 4: 15.47, cluster_split_k 64 64 13: 21.84, cluster_split_k 64 64 7: 18.27, cluster_split_k 64 64 4: 17.06, cluster_split_k 64 64 3: 17.55, persistent 128 256 3: 15.36, persistent 128 256 4 none 3 16 2: 16.18, persistent 128 128 6: 15.36, persistent 128 64 8: 16.98, persistent 64 128 8: 14.3, persistent 64 64 13: 17.42, persistent 128 128 6 none 11: 15.52, persistent 128 64 8 none 11: 17.15, persistent 64 128 8 none 11: 14.24, persistent 64 64 13 none 11: 17.06}
    - step: layers_0_layernorm_before_as_bfloat16
      sizes: {batch_size: 32}
      problem: 'loops along cols 6304 384 bfloat16: add, concat, sum, div, sub, mul, rsqrt'
      floor_us: 4.64
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 596.45, loops 8 32 128: 10.88, loops 8 64 128: 9.63, loops 8 8 128: 14.93, loops 16 32 128: 9.38, loops 4 32 128: 11.06}
    - step: layers_0_attention_q_k_v_proj
      sizes: {batch_size: 32}
      problem: 'matmul 6304 1152 384 bfloat16: add'
      floor_us: 7.24
      bound: compute
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 15.25, cluster_split_k 128 256 4: 20.69, cluster_split_k 128 128 6: 22.96, cluster_split_k 128 64 9: 31.44, cluster_split_k 128 64 4: 23.98, cluster_split_k 64 128 9: 27.22, cluster_split_k 64 128 4: 20.59, cluster_split_k 64 64 13: 38.13, cluster_split_k 64 64 7: 28.61, cluster_split_k 64 64 4: 25.9, cluster_split_k 64 64 3: 24.56, persistent 128 256 3: 18.37, persistent 128 256 4 none 3 16 2: 19.33, persistent 128 128 6: 19.81, persistent 128 64 8: 22.58, persistent 64 128 8: 19.63, persistent 64 64 13: 24.77, persistent 128 128 6 none 11: 17.7, persistent 128 64 8 none 11: 21.52, persistent 64 128 8 none 11: 17.78, persistent 64 64 13 none 11: 22.35}
    - step: layers_0_attention_attention
      sizes: {batch_size: 32}
      problem: attention 32 6 197 64 197 bfloat16
      floor_us: 6.13
      bound: memory
      plain: sm80_flash_attention
      planned: sm90_flash_attention
      us: {sm80_flash_attention: 26.05, sm90_flash_attention: 16.64, sm80_flash_attention false 3: 26.42, sm90_flash_attention 128 64: 16.94, sm90_flash_attention 64: 19.87, sm90_flash_attention 64 64: 21.98, sm90_flash_attention 192: 19.15}
    - step: layers_0_attention_o_proj
      sizes: {batch_size: 32}
      problem: 'matmul 6304 384 384 bfloat16: add'
      floor_us: 4.69
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 13.76, cluster_split_k 128 256 4: 13.18, cluster_split_k 128 128 6: 14.13, cluster_split_k 128 64 9: 15.17, cluster_split_k 128 64 4: 13.06, cluster_split_k 64 128 9: 13.84, cluster_split_k 64 128 4: 11.86, cluster_split_k 64 64 13: 17.66, cluster_split_k 64 64 7: 14.32, cluster_split_k 64 64 4: 12.58, cluster_split_k 64 64 3: 13.06, persistent 128 256 3: 13.26, persistent 128 256 4 none 3 16 2: 13.84, persistent 128 128 6: 15.06, persistent 128 64 8: 15.92, persistent 64 128 8: 14.83, persistent 64 64 13: 16.06, persistent 128 128 6 none 11: 13.26, persistent 128 64 8 none 11: 14.38, persistent 64 128 8 none 11: 12.74, persistent 64 64 13 none 11: 13.18}
    - step: layers_0_layernorm_after
      sizes: {batch_size: 32}
      problem: 'loops along cols 6304 384 bfloat16: sum, div, sub, mul, add, rsqrt'
      floor_us: 3.06
      bound: memory
      plain: loops
      planned: loops 8 32 128
      us: {loops: 307.26, loops 8 32 128: 6.34, loops 8 64 128: 7.5, loops 8 8 128: 7.02, loops 16 32 128: 7.87, loops 4 32 128: 5.95}
    - step: layers_0_mlp_fc1
      sizes: {batch_size: 32}
      problem: 'matmul 6304 1536 384 bfloat16: add, gelu'
      floor_us: 9.66
      bound: compute
      plain: cublaslt
      planned: persistent 128 128 6 none 11
      us: {cublaslt: 29.01, persistent 128 128 6 none 11: 24.83, cluster_split_k 128 256 4: 30.77, cluster_split_k 128 128 6: 33.71, cluster_split_k 128 64 9: 44.13, cluster_split_k 128 64 4: 33.5, cluster_split_k 64 128 9: 39.31, cluster_split_k 64 128 4: 29.81, cluster_split_k 64 64 13: 52.24, cluster_split_k 64 64 7: 38.27, cluster_split_k 64 64 4: 36.37, cluster_split_k 64 64 3: 34.51, persistent 128 256 3: 30.99, persistent 128 256 4 none 3 16 2: 33.01, persistent 128 128 6: 30.06, persistent 128 64 8: 35.25, persistent 64 128 8: 31.07, persistent 64 64 13: 37.23, persistent 128 64 8 none 11: 28.78, persistent 64 128 8 none 11: 25.44, persistent 64 64 13 none 11: 30.74}
    - step: layers_0_mlp_fc2
      sizes: {batch_size: 32}
      problem: 'matmul 6304 384 1536 bfloat16: add'
      floor_us: 9.66
      bound: memory
      plain: cublaslt
      planned: cublaslt
      us: {cublaslt: 22.26, cluster_split_k 128 256 4: 25.7, cluster_split_k 128 128 6: 25.95, cluster_split_k 128 128 6 none 2: 33.23, cluster_split_k 128 64 9: 30.75, cluster_split_k 64 128 9: 26.02, cluster_split_k 64 128 9 none 2: 39.47, cluster_split_k 64 64 13: 35.58, persistent 128 256 3: 25.42, persistent 128 256 4 none 3 16 2: 25.26, persistent 128 128 6: 24.42, persistent 128 64 8: 29.62, persistent 64 128 8: 23.9, persistent 64 64 13: 29.3}
