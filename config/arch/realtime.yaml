# The recommended recipe with a small network and a small kNN window, for robots without a GPU.
format: 2
train:
  channels: 16
  blocks: [1, 2, 2, 2]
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
  method: knn
  KNN: {params: {knn: 5, search: 5, sigma: 1.0, cutoff: 1.0}}
dataset:
  sensor:
    wrap: true
