# For a few labelled scans, a CPU and a robot. The sensor comes from the data file's defaults.
format: 3
network:
  name: voxel_unet
  channels: 16
  blocks: [1, 1, 1, 1]
  voxel_size: 0.45
  activation: ReLU
loss:
  terms: {cross_entropy: 1, lovasz: 1.5}
  aux_weight: 0.4
  pixels: 3000
  weight_epsilon: 0.7
optimizer:
  name: muon
  weight_decay: 0.1
  decay_norms: false  # their decay kills channels
  fine_tuning: 0.45
  schedule: one_cycle
  one_cycle: {max_lr: 0.01, warmup: 0.1}
train:
  pretrained: starter
  max_epochs: 10
  epoch_steps: 400
  batch_size: 2
  workers: 1
  crop: 0.25
  augment:
    probability: 1
    drop: 0.1
    shift: 0
    rotate: 0
    scale: 0.08
    intensity_scale: 0.3
    intensity_drop: 0.1
    objects: 1
    faults: 0.12
    polar_swap: 0.5
    laser_mix: 0.5
post:
  method: smooth
  same_range: 4.0e-6
dataset:
  sensor:
    wrap: true
    coordinates: true
    features: [log_range, intensity, robust_height, reach_step_up, reach_step_down,
      reach_step_left, reach_step_right, z_step_up, z_step_down, slope_up, slope_down, slope_left,
      slope_right, roughness]
