# Written by `rangeseg init`. docs/keys.md lists all keys.
format: 2
# The keys below are laid over this preset, which has the network and its training.
preset: small
dataset:
  sensor:
    # The sensor's name, for people who read the file. It has no effect.
    name: scans
    # The top of the image, in degrees above the horizon. Higher points go into the first row.
    fov_up: 4.77
    # The bottom of the image. Lower points go into the last row.
    fov_down: -26.85
    img_prop:
      # The number of columns.
      width: 88
      # The number of rows.
      height: 8
    # The mean of each feature. `train` measures those of added features, and all of them if the
    # list is empty.
    img_means: [2.109103, 0.256272, 0.7137023, 2.898264, -2.898264, -0.2273641, 0.2273641, 0.9851845, -0.9851845,
      0.1774524, -0.1774524, -0.02959749, 0.04492347, 4.875747]
    # The standard deviation of each feature, which is measured likewise.
    img_stds: [0.6305577, 0.09234653, 1.029951, 2.559257, 2.559257, 3.234904, 3.234904, 1.620313, 1.620313,
      0.3391264, 0.3391264, 0.6523078, 0.6522524, 1.732287]
    # A point's row follows from its elevation in even steps, from the nearest of `beams`, from its
    # ring, or from its place in KITTI's point order. The last two are held against the elevation.
    rows: angle
