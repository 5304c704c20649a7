# Written by `rangeseg init`. docs/keys.md lists all keys.
train:
  # The network, such as `unet`, `res`, `hardnet` or `fid`. `--network` sets it to `custom`.
  pipeline: unet
  # The activation function.
  act: ReLU
  # The network's width. 16 to 32 suit a CPU.
  channels: 16
  # The number of residual blocks in each stage of `res` and `fid`. In `unet`, the second stage is
  # the view from above.
  blocks: [1, 1, 1, 1]
  # The weight of each term of the loss, such as `focal`, `dice` or `label_smoothing` beside these.
  # A given table replaces the default whole.
  losses:
    cross_entropy: 1.0
    lovasz: 1.5
  # The weight of each auxiliary head's loss. The spelling `lambda` works too.
  lamda: 0.4
  # The loss and the training scores look at no more pixels of each image than this, evenly
  # scattered. 0 means all of them.
  loss_pixels: 2048
  # A class's weight in the loss is 1 / (its share of the points + `epsilon_w`).
  epsilon_w: 0.1
  # The optimiser. `muon` takes the learning rate and the weight decay that suit `adamw`.
  optimizer: muon
  # The weight decay.
  w_decay: 0.3
  # The learning rate's schedule, which has a section of that name. `cosine` works too.
  scheduler: one_cycle
  one_cycle:
    # The learning rate at the end of the warm-up.
    max_lr: 0.01
  # The length of the run.
  max_epochs: 10
  # The number of steps in an epoch, however many scans there are. With 0, an epoch is one pass over
  # the scans. `--minutes` sets this key and `max_epochs`.
  epoch_steps: 400
  # The number of scans in one optimiser step, over all devices together.
  batch_size: 2
  augment:
    # The share of the scans that get the changes from `drop` to `beam_drop`.
    probability: 1.0
    # Up to this share of the points is dropped.
    drop: 0.1
    # The chance of a shift by up to 5 m in x, 3 m in y and 1 m downwards. Where rows do not follow
    # from the angle, a point keeps its row, so only small shifts give a realistic scan.
    shift: 0.0
    # The chance of a turn about z. Its sigma is 90 degrees, or a twentieth of a narrow view.
    rotate: 0.0
    # The scene is scaled by a factor between exp(-scale) and exp(scale).
    scale: 0.2
    # The intensity is scaled by a factor between exp(-intensity_scale) and its inverse.
    intensity_scale: 0.3
    # The chance that every point gets the mean intensity.
    intensity_drop: 0.1
    # The chance that half of the view comes from another training scan (PolarMix).
    polar_swap: 0.5
    # The chance that every second band of rows comes from another scan (LaserMix).
    laser_mix: 0.5
  # Training sees this share of the image's width, at a random azimuth.
  crop: 0.25
  # Whether the crop is cut out first, and only that is projected, augmented and mixed. This is
  # several times faster, and no point leaves its pixel.
  sectors: true
  # The number of loader processes of each rank, which gets at most its share of the cores.
  workers: 1
post:
  # How a point gets its class from the pixels round it. `auto` follows `KNN.use`.
  method: smooth
dataset:
  sensor:
    # A name for the reader. It has no effect.
    name: scans
    # The top of the image, in degrees above the horizon. Higher points go into the first row.
    fov_up: 3.02
    # The bottom of the image. Lower points go into the last row.
    fov_down: -25.09
    img_prop:
      # The number of columns.
      width: 32
      # The number of rows.
      height: 64
    # The network's input channels. Each is one of these, a derived one such as `log_range` or
    # `elevation`, or any field of the scans' files.
    features: [log_range, intensity, height_above_ground, reach_step_up, reach_step_down, reach_step_left,
      reach_step_right, z_step_up, z_step_down, slope_up, slope_down, roughness]
    # The mean of each feature. `train` measures those of added features, and all of them if the
    # list is empty.
    img_means: [2.163452, 0.256272, 0.8142861, 1.15517, -1.15517, -0.01075374, 0.01075374, 0.3482656, -0.3482656,
      0.1073569, -0.1073569, 4.449491]
    # The standard deviation of each feature, which is measured likewise.
    img_stds: [0.6499788, 0.09234653, 1.068629, 2.242497, 2.242497, 3.227438, 3.227438, 1.008349, 1.008349,
      0.2590988, 0.2590988, 2.484827]
    # A point's row follows from its elevation in even steps, from the nearest of `beams`, from its
    # ring, or from its place in KITTI's point order.
    rows: angle
    # Whether the first and last column of a full circle are neighbours, in the convolutions and in
    # post-processing. Training crops do not wrap.
    wrap: true
    # The files' intensity is multiplied by this.
    intensity_scale: 1
    mount:
      # The shift in x, y and z, in metres.
      translation: [0, 0, 0]
      # Roll, pitch and yaw, in degrees.
      rotation: [0, 0, 0]
    # Returns nearer than this many metres, after the mount, get no label, and count as misses.
    min_range: 0
