name: simulated-streets
layout: semantic-kitti
root: /data/format1/scans
topic: null
label_root: null
label_field: null
label_type: uint32
skip_unlabelled: false
score_no_returns: false
scoring: all
allow_overlap: false
split:
  train: ['0']
  valid: ['1']
  test: []
labels:
  0: unlabeled
  40: ground
  50: building
  70: tree
  80: pole
  10: car
  30: person
color_map:
  0: [0, 0, 0]
  40: [255, 0, 255]
  50: [0, 200, 255]
  70: [0, 175, 0]
  80: [150, 240, 255]
  10: [245, 150, 100]
  30: [30, 30, 255]
content:
  0: 0.0
  40: 0.6812272490899636
  50: 0.1934477379095164
  70: 0.03016120644825793
  80: 0.0010400416016640667
  10: 0.0904836193447738
  30: 0.003640145605824233
learning_map:
  0: 0
  40: 1
  50: 2
  70: 3
  80: 4
  10: 5
  30: 6
learning_map_inv:
  0: 0
  1: 40
  2: 50
  3: 70
  4: 80
  5: 10
  6: 30
learning_ignore:
  0: true
class_names: {}
