# The recipe of `starter`: the network of `small`, without the intensity.
format: 3
preset: small
loss: {pixels: 4000, weight_epsilon: 0.5}
optimizer:
  weight_decay: 0.03
  one_cycle: {max_lr: 0.008, warmup: 0.02}
train:
  pretrained: none
  max_epochs: 1
  epoch_steps: 30000
  augment: {drop: 0, scale: 0.08, objects: 0, faults: 0.08, polar_swap: 0, laser_mix: 0}
dataset:
  sensor:
    name: any
    intensity_field: none
    img_prop: {width: 2048, height: 64}
    features: [log_range, robust_height, reach_step_up, reach_step_down, reach_step_left,
      reach_step_right, z_step_up, z_step_down, slope_up, slope_down, slope_left, slope_right,
      roughness]
    # Round figures near those of the simulated scans.
    img_means: [2.4, 1.5, 1.8, -1.8, 0, 0, 0.8, -0.8, 0.3, -0.3, 0, 0, 2.1]
    img_stds: [0.8, 1.2, 2.3, 2.3, 2.1, 2.1, 1.4, 1.4, 0.4, 0.4, 0.5, 0.5, 1.8]
