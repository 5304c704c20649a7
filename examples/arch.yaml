# An architecture file: the network, its training, and how scans become images.
format: 3                 # of this file's keys
preset: small             # every key that is left out here has this preset's value
network:
  aux_heads: true         # a second head trains the early layers
loss:
  terms: {cross_entropy: 1, lovasz: 1.5}
optimizer:
  schedule: one_cycle     # the section of the same name holds its settings
  one_cycle: {max_lr: 0.01, warmup: 0.1}
train:
  max_epochs: 5
  batch_size: 2           # scans in one step, over all devices together
  crop: 0.25              # each sample is a random quarter of the image
  augment: {drop: 0.1, scale: 0.2}
logging:
  report_steps: 100
post:
  method: smooth          # the back-projection from the pixels to the points
dataset:
  sensor:
    fov_up: 3             # the top of the image, in degrees above the horizon
    fov_down: -25         # and its bottom
    img_prop: {width: 1024, height: 64}   # a row for each beam, a column for each firing
    img_means: []         # empty lists are measured on the training scans
    img_stds: []
