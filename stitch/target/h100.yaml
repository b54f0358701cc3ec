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
