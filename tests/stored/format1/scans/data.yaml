# Simulated scans.
name: simulated-streets
root: .
split:
  train: [0]
  valid: [1]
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
