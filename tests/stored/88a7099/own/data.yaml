# Written by `rangeseg init`. docs/keys.md lists all keys.
format: 2
# The name that is shown beside scores.
name: scans
# How the files lie below `root`, such as `semantic-kitti`, `rellis`, `nuscenes`, `pointcept`,
# `folder` or `bag`.
layout: semantic-kitti
# The scans' folder, relative to this file. On the command line it is relative to the working
# folder.
root: ../../format1/scans
# The mIoU is the mean over all classes, over those seen in the truth or the prediction, or over
# those present in the truth. For `folder`, `pointcept` and `bag` it is `present` unless it is set.
scoring: present
split:
  # The scans to train on.
  train: ['00']
  # The scans to score on.
  valid: ['01']
# Each class has a name, the ids that mean it, a colour as red, green and blue, and whether it is
# left out of the loss and the score. Predictions give its first id. `rangeseg init --update` adds
# the ids that are new.
classes:
- {name: ignored, ids: [0], color: [70, 70, 70], ignore: true}
- {name: class_10, ids: [10], color: [115, 156, 255], ignore: false}
- {name: class_30, ids: [30], color: [104, 166, 17], ignore: false}
- {name: class_40, ids: [40], color: [242, 36, 217], ignore: false}
- {name: class_50, ids: [50], color: [115, 255, 232], ignore: false}
- {name: class_70, ids: [70], color: [166, 97, 17], ignore: false}
- {name: class_80, ids: [80], color: [88, 36, 242], ignore: false}
