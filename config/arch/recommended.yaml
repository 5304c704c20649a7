# CENet's network with the options that helped at equal training time; see docs/benchmarks.md.
# The sensor comes from the data file's arch_defaults.
format: 2
train:
  aux_loss: false
  optimizer: adamw
  w_decay: 0.01
  decay_norms: false
  scheduler: one_cycle
  one_cycle: {max_lr: 0.01, warmup: 0.1}
  max_epochs: 100
  batch_size: 6
  crop: 0.25
  augment: {probability: 1, drop: 0.1, shift: 0, scale: 0.2}
post:
  method: blend
dataset:
  sensor:
    wrap: true
