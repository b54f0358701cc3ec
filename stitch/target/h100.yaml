launch:
  kernel_seconds: {value: 2.0e-06}
  stream_step_seconds: {value: 2.5e-06}
  convolution_seconds: {value: 4.0e-06}
