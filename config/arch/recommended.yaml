train:
  channels: 16
  blocks: [1, 2, 2, 2]
  optimizer: adamw
  scheduler: one_cycle
  one_cycle: {max_lr: 0.01}
  aux_loss: false
  augment: {shift: 0}
dataset:
  sensor:
    wrap: true
