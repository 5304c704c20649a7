# The preset as format 2 had it, for the files and runs that name it. Never edit this file.
format: 2
network:
  name: hardnet
  activation: LeakyReLU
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
