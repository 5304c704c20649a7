# Written by `rangeseg init`. docs/keys.md lists all keys.
# The name that is shown beside scores.
name: scans
# How the files lie below `root`, such as `semantic-kitti`, `rellis`, `nuscenes`, `pointcept`,
# `folder` or `bag`.
layout: semantic-kitti
# The scans' folder, relative to this file. On the command line it is relative to the working
# folder.
root: ../../format1/scans
split:
  # The scans to train on. Keep neighbouring frames in one split, or validation flatters.
  train: ['00']
  # The scans to score on.
  valid: ['01']
# The name of each id.
labels:
  10: class_10
  30: class_30
  40: class_40
  50: class_50
  70: class_70
  80: class_80
# The colour of each id, as blue, green, red.
color_map:
  10: [36, 36, 242]
  30: [255, 156, 115]
  40: [17, 166, 104]
  50: [217, 36, 242]
  70: [232, 255, 115]
  80: [17, 97, 166]
# Each id's share or count of the points, by which rare classes weigh more in the loss. If it is
# absent, it is measured on up to 2,000 training scans.
content:
  10: 0.09048362
  30: 0.003640146
  40: 0.6812272
  50: 0.1934477
  70: 0.03016121
  80: 0.001040042
# The class of each id. Several ids with one class are merged.
learning_map:
  10: 0
  30: 1
  40: 2
  50: 3
  70: 4
  80: 5
# The id that predictions give for each class.
learning_map_inv:
  0: 10
  1: 30
  2: 40
  3: 50
  4: 70
  5: 80
# A class marked true is left out of the loss and the score, and is never predicted.
learning_ignore:
  0: false
  1: false
  2: false
  3: false
  4: false
  5: false
