# An architecture file: the network, its training, and how scans become images.
# Every key may be left out, and then has its default.
format: 2                 # of this file's keys
train:
  pipeline: res           # the network
  channels: 16            # its width: 16 to 32 suit a CPU, and the paper has 128
  blocks: [1, 2, 2, 2]    # its depth, in residual blocks for each stage
  aux_loss: false         # no auxiliary heads, which saves time
  losses: {cross_entropy: 1, lovasz: 1.5, boundary: 1}
  optimizer: adamw
  w_decay: 0.01
  scheduler: one_cycle    # the section of the same name holds its settings
  one_cycle: {max_lr: 0.01, warmup: 0.1}
  max_epochs: 100
  batch_size: 6           # scans in one step, over all devices together
  crop: 0.25              # each sample is a random quarter of the image
  augment: {probability: 1, drop: 0.1, shift: 0, scale: 0.2}
post:
  method: knn             # how the pixels' classes get back to the points
dataset:
  sensor:
    fov_up: 3             # the top of the image, in degrees above the horizon
    fov_down: -25         # and its bottom
    img_prop: {width: 512, height: 64}    # one row for each beam
    wrap: true            # the left and right edges are neighbours
    features: [range, x, y, z, intensity]
    img_means: []         # empty lists are measured on the training scans
    img_stds: []
