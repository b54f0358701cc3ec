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
    value: 3.5
    measurement: Set so that the widest tiles lead at the power cap, as they did on GEMMs of over 100 us.
  narrow_mma_columns:
    value: 34.9
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  narrow_mma_share:
    value: 0.671
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  l2_bandwidth:
    value: 6890000000000.0
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  common_tile_l2_bandwidth:
    value: 8050000000000.0
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  sm_bandwidth:
    value: 160000000000.0
    measurement: Above the 64 bytes a cycle that small tiles reached, as the overlap of times adds to it.
  memory_latency_seconds:
    value: 1.23e-06
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  l2_slice_seconds:
    value: 1.8e-08
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  overlap_exponent:
    value: 5.51
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  large_cluster_sm_share:
    value: 0.91
    measurement: Set while tuning the TMA kernels. What was timed is not recorded.
  block_instruction_rate:
    value: 388000000000.0
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  warp_instruction_rate:
    value: 44900000000.0
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  block_store_instructions:
    value: 22.2
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  warp_store_instructions:
    value: 21.3
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  convolution_store_instructions:
    value: 43.7
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  last_epilogue_factor:
    value: 1.14
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  earlier_epilogue_factor:
    value: 0.502
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  handover_seconds:
    value: 8.98e-07
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  cluster_sync_seconds:
    value: 6.36e-07
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  cluster_reduction_factor:
    value: 2.65
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  block_start_seconds:
    value: 3.0e-06
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  partials_passes:
    value: 4.55
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  reduction_launch_seconds:
    value: 5.73e-07
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  reduction_column_seconds:
    value: 1.07e-08
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  multicast_start_seconds:
    value: 1.93e-07
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  multicast_k_tile_seconds:
    value: 5.92e-09
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  start_seconds:
    value: 1.5e-06
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  awaited_store_instructions:
    value: 17.4
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  consumer_instruction_rate:
    value: 225000000000.0
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  consumer_store_instructions:
    value: 19.1
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  pull_seconds:
    value: 1.2e-06
    measurement: The two reductions differed by 1.2 to 1.8 us on four GEMMs of up to 128 rows.
  merged_load_share:
    value: 0.463
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  merging_blocks:
    value: 3.05
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  reread_share:
    value: 0.244
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  consumer_epilogue_factor:
    value: 0.484
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  lockstep_share:
    value: 0.845
    measurement: Fitted to 2148 timings of 116 GEMMs and convolutions, launched back to back in CUDA graphs.
  drifted_load_share:
    value: 0.62
    measurement: Set so that the fastest candidates lead, in 2582 timings of 321 GEMMs and convolutions within whole
      models.
  column_store_instructions:
    value: 15.0
    measurement: Set so that the fastest candidates lead, in 2582 timings of 321 GEMMs and convolutions within whole
      models.
  shortest_turn_seconds:
    value: 2.6e-07
    measurement: Set so that the fastest candidates lead, in 2582 timings of 321 GEMMs and convolutions within whole
      models.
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
    value: 0.143
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  squeeze_seconds:
    value: 1.5e-06
    measurement: A round estimate. No timing is recorded.
  instruction_rate:
    value: 4440000000.0
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  thread_instruction_rate:
    value: 1320000000.0
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  thread_instructions:
    value: 7.69
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  copy_instructions:
    value: 2.87
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 29500000000.0
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  pixel_bytes:
    value: 12.8
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  block_seconds:
    value: 1.65e-06
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
  overlap_exponent:
    value: 5.46
    measurement: Fitted to 68 configs of 13 steps, each timed back to back in a CUDA graph.
sm80_gemm:
  tap_bytes:
    value: 16.7
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  library_seconds:
    value: 6.0e-06
    measurement: A round estimate. No timing is recorded.
  fma_share:
    value: 0.8
    measurement: A round estimate. No timing is recorded.
  overlap_exponent:
    value: 2.56
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  sm_flops:
    value: 5840000000000.0
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  shared_bandwidth:
    value: 428000000000.0
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 78300000000.0
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  row_bytes:
    value: 15.4
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  sm_shared_bytes:
    value: 233472.0
    measurement: The H100's 228 KB.
  instruction_rate:
    value: 543000000000.0
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  store_instructions:
    value: 40.7
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
  saturating_warps:
    value: 8.15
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
    value: 1870000000000.0
    measurement: Fitted to 200 configs of 47 steps, each timed back to back in a CUDA graph.
direct_1x1:
  overlap_exponent:
    value: 16.4
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  cycles_per_second:
    value: 1700000000.0
    measurement: A round estimate. No timing is recorded.
  row_tile_cycles:
    value: 75.4
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  filter_cycles:
    value: 8.51
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  mma_cycles:
    value: 0.747
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  output_cycles:
    value: 0.213
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 113000000000.0
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  block_seconds:
    value: 1.53e-06
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  round_seconds:
    value: 2.86e-07
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
  saturating_warps:
    value: 6.28
    measurement: Fitted to 24 configs of 5 steps, each timed back to back in a CUDA graph.
grouped_convolution:
  cycles_per_second:
    value: 1700000000.0
    measurement: A round estimate. No timing is recorded.
  row_tile_cycles:
    value: 16.4
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  ldmatrix_cycles:
    value: 2.68
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  mma_cycles:
    value: 0.84
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  output_cycles:
    value: 3.0
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  work_cycles:
    value: 0.00388
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  filter_cycles:
    value: 3.25
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  sm_bandwidth:
    value: 32400000000.0
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  pixel_bytes:
    value: 55.0
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  turn_seconds:
    value: 2.64e-07
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  saturating_warps:
    value: 11.8
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
  overlap_exponent:
    value: 3.36
    measurement: Fitted to 69 configs of 16 steps, each timed back to back in a CUDA graph.
