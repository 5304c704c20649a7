format: 2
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
classes: [{name: unlabeled, ids: [0], color: [0, 0, 0], ignore: true}, {name: ground, ids: [40], color: [
      255, 0, 255], ignore: false}, {name: building, ids: [50], color: [255, 200, 0], ignore: false},
  {name: tree, ids: [70], color: [0, 175, 0], ignore: false}, {name: pole, ids: [80], color: [255, 240,
      150], ignore: false}, {name: car, ids: [10], color: [100, 150, 245], ignore: false}, {name: person,
    ids: [30], color: [255, 30, 30], ignore: false}]
content:
  0: 0.0
  40: 0.6812272490899636
  50: 0.1934477379095164
  70: 0.03016120644825793
  80: 0.0010400416016640667
  10: 0.0904836193447738
  30: 0.003640145605824233
