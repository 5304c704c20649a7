format: 2
network:
  name: unet
  activation: ReLU
  channels: 2
  blocks: [1, 1, 1, 1]
  column_stride: 0
  voxel_size: 0.45
  head_channels: 0
  aux_heads: true
loss:
  terms:
    cross_entropy: 1.0
    lovasz: 1.5
  aux_weight: 0.4
  pixels: 3000
  weight_epsilon: 0.2
optimizer:
  name: muon
  momentum: 0.9
  weight_decay: 0.3
  decay_norms: false
  clip_norm: 0.0
  ema: 0.0
  schedule: one_cycle
  cosine:
    min_lr: 0.0001
    max_lr: 0.01
    first_cycle: 50.0
    cycle: 1.0
    warmup_epochs: 1.0
    gamma: 1.0
  decay:
    lr: 0.01
    warmup_epochs: 1.0
    lr_decay: 0.99
  one_cycle:
    max_lr: 0.01
    warmup: 0.1
train:
  max_epochs: 2
  epoch_steps: 60
  validate_epochs: 1
  validation_scans: 0
  patience: 0
  max_skipped: 20
  freeze: []
  batch_size: 2
  accumulate: 1
  sync_bn: auto
  last_batch: keep
  sampler: uniform
  augment:
    probability: 1.0
    drop: 0.1
    mirror: 0.5
    shift: 0.0
    shift_scale: 1.0
    rotate: 0.0
    scale: 0.15
    jitter: 0.0
    intensity_scale: 0.3
    intensity_drop: 0.1
    beam_drop: 0.0
    polar_swap: 0.5
    polar_paste: 0.0
    objects: 2.0
    paste_classes: []
    laser_mix: 0.5
  crop: 0.5
  sectors: 1
  widths: {}
  seed: 0
  precision: fp32
  cpu_speedups: true
  compile: false
  workers: 0
logging:
  report_steps: 50
  save_minutes: 15.0
  save_epochs: 0
  histograms: false
  draw_validation: false
  draw_training: false
  draw_steps: 50
post:
  method: smooth
  knn:
    neighbours: 7
    window: 7
    sigma: 1.0
    cutoff: 2.0
  interleave: 1
  mirror: false
  rotations: 1
dataset:
  sensor:
    name: HDL64
    fov_up: 3.0
    fov_down: -25.0
    fov_left: 180.0
    fov_right: -180.0
    img_prop:
      width: 64
      height: 16
    features: [log_range, intensity, height_above_ground, reach_step_up, reach_step_down, reach_step_left,
      reach_step_right, z_step_up, z_step_down, slope_up, slope_down, slope_left, slope_right, roughness]
    img_means: [2.115153, 0.256272, 0.7391694, 2.338662, -2.338662, -0.2962856, 0.2962856, 0.6698286,
      -0.6698286, 0.1653581, -0.1653581, -0.04247373, 0.05630129, 4.670228]
    img_stds: [0.6238504, 0.09234653, 1.031886, 2.396214, 2.396214, 2.911601, 2.911601, 1.315144, 1.315144,
      0.3282954, 0.3282954, 0.4914517, 0.4926079, 1.731731]
    rows: angle
    beams: []
    rings: []
    wrap: true
    columns: []
    value_type: float32
    ring_field: ring
    intensity_field: auto
    intensity_scale: 1.0
    xyz_scale: 1.0
    fillers: []
    filler_range: 0.0
    mount:
      translation: [0.0, 0.0, 0.0]
      rotation: [0.0, 0.0, 0.0]
    up: [0.0, 0.0, 1.0]
    min_range: 0.0
    max_range: 1000.0
