note: Constants of the cost models on an H100 80GB HBM3. calibration.py says what each means. Raw timings were not
  kept for a value whose measurement does not name benchmarks/refit.py.
launch:
  kernel_seconds:
    value: 2.0e-06
    measurement: A round estimate. No timing is recorded.
  stream_step_seconds:
    value: 2.5e-06
    measurement: A round estimate. No timing is recorded.
  convolution_seconds:
    value: 4.0e-06
    measurement: From times of im2col convolutions, over those of their roofline model.
gemm:
  mma_extra_columns:
    value: 6.0
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  narrow_mma_columns:
    value: 69.0
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  narrow_mma_share:
    value: 0.52
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  l2_bandwidth:
    value: 7500000000000.0
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  common_tile_l2_bandwidth:
    value: 11800000000000.0
    measurement: Fitted to GEMM and convolution steps timed inside whole models.
  sm_bandwidth:
    value: 110000000000.0
    measurement: Fitted to GEMM and convolution steps timed inside whole models.
  memory_latency_seconds:
    value: 1.0e-06
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  l2_slice_seconds:
    value: 1.8e-08
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  overlap_exponent:
    value: 6.0
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  large_cluster_sm_share:
    value: 0.91
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  block_instruction_rate:
    value: 180000000000.0
    measurement: Set when the model came to weigh an epilogue's arithmetic. What was timed is not recorded.
  warp_instruction_rate:
    value: 28000000000.0
    measurement: Set when the model came to weigh an epilogue's arithmetic. What was timed is not recorded.
  block_store_instructions:
    value: 15.0
    measurement: Set when the model came to weigh an epilogue's arithmetic. What was timed is not recorded.
  warp_store_instructions:
    value: 21.0
    measurement: Set when the model came to weigh an epilogue's arithmetic. What was timed is not recorded.
  convolution_store_instructions:
    value: 56.0
    measurement: Set when the model came to weigh an epilogue's arithmetic. What was timed is not recorded.
  last_epilogue_factor:
    value: 1.1
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  earlier_epilogue_factor:
    value: 0.15
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  handover_seconds:
    value: 6.0e-07
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  cluster_sync_seconds:
    value: 9.0e-07
    measurement: Fitted to GEMM and convolution steps timed inside whole models.
  cluster_reduction_factor:
    value: 2.3
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  block_start_seconds:
    value: 3.0e-06
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  partials_passes:
    value: 3.0
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  reduction_launch_seconds:
    value: 5.0e-07
    measurement: Fitted to GEMM and convolution steps timed inside whole models.
  reduction_column_seconds:
    value: 2.5e-08
    measurement: Fitted to GEMM and convolution steps timed inside whole models.
  multicast_start_seconds:
    value: 7.0e-07
    measurement: Fitted to GEMM and convolution steps timed inside whole models.
  multicast_k_tile_seconds:
    value: 1.9e-08
    measurement: Fitted to GEMM and convolution steps timed inside whole models.
skinny_gemm:
  sm_bandwidth:
    value: 40000000000.0
    measurement: Set when the skinny GEMM was written. What was timed is not recorded.
  block_seconds:
    value: 1.5e-06
    measurement: Set when the skinny GEMM was written. What was timed is not recorded.
  split_k_seconds:
    value: 5.0e-07
    measurement: Set when the skinny GEMM was written. What was timed is not recorded.
packed_gemm:
  unpack_rate:
    value: 70000000000.0
    measurement: A round estimate. No timing is recorded.
  mma_sync_share:
    value: 0.6
    measurement: A round estimate. No timing is recorded.
  wgmma_share:
    value: 1.0
    measurement: A round estimate. No timing is recorded.
  stage_seconds:
    value: 2.0e-08
    measurement: A round estimate. No timing is recorded.
  block_seconds:
    value: 1.5e-06
    measurement: A round estimate. No timing is recorded.
direct_convolution:
  cycles_per_second:
    value: 1700000000.0
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  mma_cycles:
    value: 1.6
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  load_pixel_cycles:
    value: 0.3
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  load_element_cycles:
    value: 0.08
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  load_line_cycles:
    value: 1.5
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  store_element_cycles:
    value: 0.1
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  store_line_cycles:
    value: 0.25
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  partial_sector_bytes:
    value: 330.0
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  tile_latency_cycles:
    value: 2500.0
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  saturating_warps:
    value: 12.0
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
  filter_load_cycles:
    value: 0.5
    measurement: Set while tuning the direct convolution. What was timed is not recorded.
depthwise_convolution:
  serial_share:
    value: 1.43e-01
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  squeeze_seconds:
    value: 1.500e-06
    measurement: A round estimate. No timing is recorded.
  instruction_rate:
    value: 4.44e+09
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  thread_instruction_rate:
    value: 1.32e+09
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  thread_instructions:
    value: 7.69e+00
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  copy_instructions:
    value: 2.87e+00
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 2.95e+10
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  pixel_bytes:
    value: 1.28e+01
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  block_seconds:
    value: 1.65e-06
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  overlap_exponent:
    value: 5.46e+00
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
sm80_gemm:
  tap_bytes:
    value: 1.67e+01
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  library_seconds:
    value: 6.000e-06
    measurement: A round estimate. No timing is recorded.
  fma_share:
    value: 8.000e-01
    measurement: A round estimate. No timing is recorded.
  overlap_exponent:
    value: 2.56e+00
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  sm_flops:
    value: 5.84e+12
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  shared_bandwidth:
    value: 4.28e+11
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 7.83e+10
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  row_bytes:
    value: 1.54e+01
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  sm_shared_bytes:
    value: 233472.0
    measurement: The H100's 228 KB.
  instruction_rate:
    value: 5.43e+11
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  store_instructions:
    value: 4.07e+01
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  saturating_warps:
    value: 8.15e+00
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  block_seconds:
    value: 1.71e-06
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  k_tile_seconds:
    value: 3.26e-09
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  load_seconds:
    value: 5.5e-07
    measurement: Between the fit with warm weights (0.39 us) and steps of ResNet-50 with cold ones (0.72 us).
  reduction_seconds:
    value: 1.38e-06
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  partials_bandwidth:
    value: 1.87e+12
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
direct_1x1:
  overlap_exponent:
    value: 1.64e+01
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  cycles_per_second:
    value: 1.700e+09
    measurement: A round estimate. No timing is recorded.
  row_tile_cycles:
    value: 7.54e+01
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  filter_cycles:
    value: 8.51e+00
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  mma_cycles:
    value: 7.47e-01
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  output_cycles:
    value: 2.13e-01
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 1.13e+11
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  block_seconds:
    value: 1.53e-06
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  round_seconds:
    value: 2.86e-07
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  saturating_warps:
    value: 6.28e+00
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
grouped_convolution:
  cycles_per_second:
    value: 1.700e+09
    measurement: A round estimate. No timing is recorded.
  row_tile_cycles:
    value: 1.64e+01
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  ldmatrix_cycles:
    value: 2.68e+00
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  mma_cycles:
    value: 8.40e-01
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  output_cycles:
    value: 3.00e+00
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  work_cycles:
    value: 3.88e-03
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  filter_cycles:
    value: 3.25e+00
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 3.24e+10
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  pixel_bytes:
    value: 5.50e+01
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  turn_seconds:
    value: 2.64e-07
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  saturating_warps:
    value: 1.18e+01
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  overlap_exponent:
    value: 3.36e+00
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
