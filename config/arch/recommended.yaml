train:
  optimizer: adamw
  w_decay: 0.01
  decay_norms: false
  scheduler: one_cycle
  one_cycle: {max_lr: 0.01}
  crop: 0.25
  augment: {probability: 1, drop: 0.1, shift: 0}
post:
  method: blend
