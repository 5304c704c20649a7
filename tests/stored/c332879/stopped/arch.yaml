train:
  pipeline: unet
  act: ReLU
  channels: 2
  blocks: [1, 1, 1, 1]
  column_stride: 0
  head_channels: 0
  freeze: []
  losses:
    cross_entropy: 1.0
    lovasz: 1.5
  loss: xentropy
  aux_loss: true
  lamda: 0.4
  loss_pixels: 8192
  epsilon_w: 0.1
  optimizer: muon
  momentum: 0.9
  w_decay: 0.1
  decay_norms: true
  clip_norm: 0.0
  ema: 0.0
  scheduler: one_cycle
  consine:
    min_lr: 0.0001
    max_lr: 0.01
    first_cycle: 50.0
    cycle: 1.0
    wup_epochs: 1.0
    gamma: 1.0
  decay:
    lr: 0.01
    wup_epochs: 1.0
    lr_decay: 0.99
  one_cycle:
    max_lr: 0.01
    warmup: 0.1
  max_epochs: 100
  epoch_steps: 0
  patience: 0
  max_skipped: 20
  batch_size: 1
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
    scale: 0.2
    jitter: 0.0
    intensity_scale: 0.3
    intensity_drop: 0.1
    beam_drop: 0.0
    polar_swap: 0.5
    polar_paste: 0.0
    paste_classes: []
    laser_mix: 0.5
  crop: 0.25
  sectors: true
  widths: {}
  seed: 0
  precision: fp32
  cpu_speedups: true
  compile: false
  workers: 0
  report_batch: 50
  report_epoch: 50
  validation_scans: 0
  save_minutes: 15.0
  save_epochs: 0
  save_summary: false
  save_scans: false
  show_scans: false
  save_batch: 50
post:
  method: blend
  KNN:
    use: true
    params:
      knn: 7
      search: 7
      sigma: 1.0
      cutoff: 2.0
  interleave: 1
  mirror: false
  rotations: 1
dataset:
  labels: kitti
  scans: kitti
  max_points: 0
  sensor:
    name: HDL64
    type: spherical
    fov_up: 3.0
    fov_down: -25.0
    fov_left: 180.0
    fov_right: -180.0
    img_prop:
      width: 64
      height: 16
    features: [log_range, intensity, height_above_ground, reach_step_up, reach_step_down, reach_step_left,
      reach_step_right, z_step_up, z_step_down, slope_up, slope_down, roughness]
    img_means: [2.115153, 0.256272, 0.7391694, 2.338662, -2.338662, -0.2962856, 0.2962856, 0.6698286,
      -0.6698286, 0.1653581, -0.1653581, 4.670228]
    img_stds: [0.6238504, 0.09234653, 1.031886, 2.396214, 2.396214, 2.911601, 2.911601, 1.315144, 1.315144,
      0.3282954, 0.3282954, 1.731731]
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
