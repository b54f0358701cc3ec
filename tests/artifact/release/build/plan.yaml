machine: {name: NVIDIA H100 80GB HBM3, arch: sm_90, sm_count: 132, bandwidth: 3160000000000.0, half_flops: 770000000000000.0,
  tf32_flops: 405000000000000.0, fp32_flops: 51000000000000.0, measured: false}
choices:
  merge_projections: true
  fuse_epilogues: true
  algebra: true
  direct_convolutions: true
  fuse_chains: true
  fuse_norms: true
  groups: []
floor_us: 0.015594936708860759
packing: []
steps:
- name: project
  source: project
  nodes: [project_view_3, project, project_view_2, project_add, tanh]
  reads: [x, project_weight, project_bias]
  writes: [tanh]
  domain:
    rows: length
    cols: 64
    places:
      tanh: [_row, _col]
    lanes: cols
    spans:
      tanh: [0, 64]
    ratio: 1
    window: 1
    cropped: false
    pooled: []
  strategy: {name: streaming, tile_m: 64, tile_n: 32, stages: 18, share: none, split: 1, prefetch: 0}
  workspace: null
  reason: matmul, with add, tanh done while the product is on chip
  flops: 1310720
  bytes: 49280
  floor_us: 0.015594936708860759
- name: attention
  source: attention
  nodes: [view_2, view_3, view_7, attention]
  reads: [tanh]
  writes: [attention]
  domain: null
  strategy: {name: hopper_attention, tile_queries: 64, tile_keys: 128, maps_mask: false}
  workspace: null
  reason: attention in one kernel, so that the scores stay on chip
  flops: 3297280
  bytes: 40960
  floor_us: 0.012962025316455697
- name: as_float16
  source: as_float16
  nodes: [view_4, add, as_float32, sum, constant, div, view_5, sub, mul, sum_2, div_2, constant_3, add_2, rsqrt,
    view_6, mul_2, as_float16]
  reads: [attention, x]
  writes: [as_float16]
  domain:
    rows: length
    cols: 64
    places:
      add: [_row, _col]
      sum: [_row, _col]
      div: [_row, 0]
      sum_2: [_row, _col]
      rsqrt: [_row, 0]
      as_float16: [_row, _col]
    lanes: cols
    spans: {}
    ratio: 1
    window: 1
    cropped: false
    pooled: []
  strategy: {name: loops, vector: 8, team: 8, block: 128, windows: 1}
  workspace: null
  reason: add, sum, div, sub, mul, rsqrt in one kernel, so that nothing between them is stored
  flops: 0
  bytes: 61440
  floor_us: 0.019443037974683545
buffers:
  x:
    storage: x
    strides: [64, 1]
    offset: 0
  project_weight:
    storage: project_weight
    strides: [64, 1]
    offset: 0
  project_bias:
    storage: project_bias
    strides: [1]
    offset: 0
  tanh:
    storage: tanh
    strides: [64, 1]
    offset: 0
  attention:
    storage: attention
    strides: [length * 64, 64, 64, 1]
    offset: 0
  as_float16:
    storage: as_float16
    strides: [64, 1]
    offset: 0
storages:
  x: {kind: input, nbytes: length * 128, position: 0, key: '', phase: run, first: 0, last: 0, rank: 0}
  project_weight: {kind: weight, nbytes: 8192, position: 0, key: project.weight, phase: run, first: 0, last: 0,
    rank: 0}
  project_bias: {kind: weight, nbytes: 128, position: 0, key: project.bias, phase: run, first: 0, last: 0, rank: 0}
  tanh: {kind: arena, nbytes: length * 128, position: 0, key: '', phase: run, first: 0, last: 1, rank: 0}
  attention: {kind: arena, nbytes: length * 128, position: 0, key: '', phase: run, first: 1, last: 2, rank: 1}
  as_float16: {kind: output, nbytes: length * 128, position: 0, key: '', phase: run, first: 0, last: 0, rank: 0}
graph:
  nodes:
  - name: x
    op: {position: 0, kind: input}
    inputs: []
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: '', file: '', line: 0, code: ''}
  - name: project_weight
    op:
      key: project.weight
      role: parameter
      tied_keys: []
      kind: weight
    inputs: []
    type:
      shape: [64, 64]
      dtype: float16
    origin: {module: project, file: '', line: 0, code: ''}
  - name: project_bias
    op:
      key: project.bias
      role: parameter
      tied_keys: []
      kind: weight
    inputs: []
    type:
      shape: [64]
      dtype: float16
    origin: {module: project, file: '', line: 0, code: ''}
  - name: project_view_3
    op:
      index: [i1, i0]
      fill: null
      kind: view
    inputs: [project_weight]
    type:
      shape: [64, 64]
      dtype: float16
    origin: {module: project, file: block.py, line: 13, code: 'heads = torch.tanh(self.project(x))[None, None]'}
  - name: project
    op: {rms_epsilon: null, kind: matmul}
    inputs: [x, project_view_3]
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: project, file: block.py, line: 13, code: 'heads = torch.tanh(self.project(x))[None, None]'}
  - name: project_view_2
    op:
      index: [i1]
      fill: null
      kind: view
    inputs: [project_bias]
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: project, file: block.py, line: 13, code: 'heads = torch.tanh(self.project(x))[None, None]'}
  - name: project_add
    op: {function: add, kind: pointwise}
    inputs: [project, project_view_2]
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: project, file: block.py, line: 13, code: 'heads = torch.tanh(self.project(x))[None, None]'}
  - name: tanh
    op: {function: tanh, kind: pointwise}
    inputs: [project_add]
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 13, code: 'heads = torch.tanh(self.project(x))[None, None]'}
  - name: view_2
    op:
      index: [i2, i3]
      fill: null
      kind: view
    inputs: [tanh]
    type:
      shape: [1, 1, length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 14, code: 'mixed = nn.functional.scaled_dot_product_attention(heads,
        heads, heads, is_causal=True)'}
  - name: view_3
    op:
      index: [i2, i3]
      fill: null
      kind: view
    inputs: [tanh]
    type:
      shape: [1, 1, length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 14, code: 'mixed = nn.functional.scaled_dot_product_attention(heads,
        heads, heads, is_causal=True)'}
  - name: view_7
    op:
      index: [i2, i3]
      fill: null
      kind: view
    inputs: [tanh]
    type:
      shape: [1, 1, length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 14, code: 'mixed = nn.functional.scaled_dot_product_attention(heads,
        heads, heads, is_causal=True)'}
  - name: attention
    op:
      scale: 0.125
      causal: true
      masked_rows: zero
      score: []
      softmax: true
      is_bias: false
      kind: attention
    inputs: [view_2, view_3, view_7]
    type:
      shape: [1, 1, length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 14, code: 'mixed = nn.functional.scaled_dot_product_attention(heads,
        heads, heads, is_causal=True)'}
  - name: view_4
    op:
      index: [0, 0, i0, i1]
      fill: null
      kind: view
    inputs: [attention]
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: add
    op: {function: add, kind: pointwise}
    inputs: [view_4, x]
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: as_float32
    op: {stored: false, kind: cast}
    inputs: [add]
    type:
      shape: [length, 64]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: sum
    op:
      function: sum
      dims: [1]
      kind: reduce
    inputs: [as_float32]
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: constant
    op: {value: 64.0, kind: full}
    inputs: []
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: div
    op: {function: div, kind: pointwise}
    inputs: [sum, constant]
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: view_5
    op:
      index: [i0, 0]
      fill: null
      kind: view
    inputs: [div]
    type:
      shape: [length, 64]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: sub
    op: {function: sub, kind: pointwise}
    inputs: [as_float32, view_5]
    type:
      shape: [length, 64]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: mul
    op: {function: mul, kind: pointwise}
    inputs: [sub, sub]
    type:
      shape: [length, 64]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: sum_2
    op:
      function: sum
      dims: [1]
      kind: reduce
    inputs: [mul]
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: div_2
    op: {function: div, kind: pointwise}
    inputs: [sum_2, constant]
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: constant_3
    op: {value: 1.0e-05, kind: full}
    inputs: []
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: add_2
    op: {function: add, kind: pointwise}
    inputs: [div_2, constant_3]
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: rsqrt
    op: {function: rsqrt, kind: pointwise}
    inputs: [add_2]
    type:
      shape: [length, 1]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: view_6
    op:
      index: [i0, 0]
      fill: null
      kind: view
    inputs: [rsqrt]
    type:
      shape: [length, 64]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: mul_2
    op: {function: mul, kind: pointwise}
    inputs: [sub, view_6]
    type:
      shape: [length, 64]
      dtype: float32
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  - name: as_float16
    op: {stored: false, kind: cast}
    inputs: [mul_2]
    type:
      shape: [length, 64]
      dtype: float16
    origin: {module: '', file: block.py, line: 15, code: 'return nn.functional.layer_norm(mixed[0, 0] + x, [64])'}
  outputs: [as_float16]
  mutations: {}
  symbols:
  - {name: length, low: 1, high: 192, example: 160}
  precision: {tf32_matmul: false, tf32_convolution: true}
