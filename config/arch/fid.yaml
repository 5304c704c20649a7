# CENet's recipe with the fid network. The sensor comes from the data file's arch_defaults.
format: 3
network:
  name: fid
  activation: SiLU
  aux_heads: true
optimizer:
  schedule: cosine
  cosine: {min_lr: 0.0001, max_lr: 0.01, first_cycle: 50, cycle: 1, warmup_epochs: 1, gamma: 1.0}
train:
  max_epochs: 100
  batch_size: 6
dataset:
  sensor:
    wrap: true
