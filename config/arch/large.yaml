# A wide `voxel_unet`, for a GPU. The sensor comes from the data file's defaults.
format: 3
network:
  name: voxel_unet
  channels: 48
  blocks: [1, 1, 2, 1]
  voxel_size: 0.3
  activation: ReLU
loss:
  terms: {cross_entropy: 1, lovasz: 1.5}
  aux_weight: 0.4
  pixels: 8192
  weight_epsilon: 0.1
optimizer:
  name: muon
  momentum: 0.8  # a step of 24 sectors needs little averaging
  weight_decay: 0.05
  decay_norms: false  # their decay kills channels
  schedule: one_cycle
  one_cycle: {max_lr: 0.02, warmup: 0.1}
train:
  max_epochs: 25  # each shows the network all four quarters of every scan
  batch_size: 6
  crop: 0.25
  sectors: 4
  augment:
    probability: 1
    drop: 0.1
    shift: 0
    rotate: 0
    scale: 0.2
    intensity_scale: 0.3
    intensity_drop: 0.1
    objects: 2
    faults: 0.2
    polar_swap: 0.5
    laser_mix: 0.5
post:
  method: blend
  same_range: 4.0e-6
dataset:
  sensor:
    wrap: true
    coordinates: true
    features: [log_range, intensity, robust_height, reach_step_up, reach_step_down,
      reach_step_left, reach_step_right, z_step_up, z_step_down, slope_up, slope_down, slope_left,
      slope_right, roughness]
